"""Tables from pandas, one row per sample or per sample and layer, with logits or only a prediction and confidence."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerlens.errors import LayerlensError
from layerlens.importers.roles import ask_for, assign_roles, numbered_order, some

CLASS_COLUMN = re.compile(r"(?:logits?|probs?|probability|scores?)[_ .-]?(.+)|(?:[pz]_?)?(\d+)", re.IGNORECASE)


def frame_arguments(
    frame: pd.DataFrame, chosen: Mapping[str, str], layers: Sequence[str] | None, file: Path
) -> tuple[dict[str, Any], list[str]]:
    """The arguments of `Trace.from_logits` or `Trace.from_predictions`, and the columns that were not used."""
    has_named_index = frame.index.nlevels > 1 or frame.index.name not in (None, "line")
    frame = (frame.reset_index() if has_named_index else frame).rename(columns=str)
    if frame.columns.has_duplicates or frame.empty:
        raise LayerlensError(f"{file} must have rows, and no two columns of one name. It has: {some(frame.columns)}.")
    roles = assign_roles(frame.columns, chosen, file)
    others = [name for name in frame.columns if not any(name in found for found in roles.values())]
    columns = {role: frame[found[0]] for role, found in roles.items() if role != "logits"}
    names = roles.get("logits") or _logit_columns(frame, others)
    values, arguments = _logits(frame[names], file) if names else (_predictions(columns, frame, file), {})
    per_sample: dict[str, np.ndarray] = {
        role: as_classes(columns[role]) for role in ("labels", "ids", "split") if role in columns
    }
    if "layers" in columns:
        place, arguments["layers"] = _align(as_classes(columns["layers"]), per_sample, layers, file)
        values = {role: array[0][place] for role, array in values.items()}
        per_sample = {role: _same_along(array[place], role, file) for role, array in per_sample.items()}
        if "cost" in columns:
            arguments["cost"] = _same_along(numbers(columns["cost"], file)[place].T, "cost", file)
    if "labels" in per_sample and _are_own_numbers(arguments.get("classes", [])):
        per_sample["labels"] = np.char.replace(per_sample["labels"].astype(str), ".0", "")
    unused = [name for name in others if name not in names]
    return arguments | values | per_sample | {"order": "layers-first"}, unused


def _logits(columns: pd.DataFrame, file: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """From a column of lists per layer, or a column of numbers per class. Also gives the names that those stand for."""
    names = list(columns)
    if _holds_lists(columns[names[0]]):
        logits = np.stack([_lists(columns[name], file) for name in names])
        return {"logits": logits}, {"layers": names} if len(names) > 1 else {}
    logits = np.column_stack([numbers(columns[name], file) for name in names])[None]
    return {"logits": logits}, {"classes": [(_split_name(name) or ("", name))[1] for name in names]}


def _predictions(columns: Mapping[str, pd.Series], frame: pd.DataFrame, file: Path) -> dict[str, np.ndarray]:
    if lacking := [role for role in ("prediction", "confidence") if role not in columns]:
        raise ask_for(lacking[0] if len(lacking) == 1 else "logits", frame.columns, file)
    prediction, confidence = as_classes(columns["prediction"]), numbers(columns["confidence"], file)
    return {"prediction": prediction[None], "confidence": confidence[None]}


def _are_own_numbers(classes: Sequence[str]) -> bool:
    """Classes numbered otherwise than from 0, so that a label names a column and is not its position."""
    return all(map(str.isdecimal, classes)) and list(map(int, classes)) != list(range(len(classes)))


def _split_name(column: str) -> tuple[str, str] | None:
    """The prefix and the class of a name like logit_3."""
    match = CLASS_COLUMN.fullmatch(column)
    return (column[: match.start(match.lastindex or 0)].lower(), match[1] or match[2]) if match else None


def _logit_columns(frame: pd.DataFrame, others: list[str]) -> list[str]:
    if listed := [name for name in others if _holds_lists(frame[name])]:
        return listed if len(listed) == 1 else numbered_order(listed) or []
    prefixes = {name: parts[0] for name in others if (parts := _split_name(name))}
    if len(prefixes) < 2 or len(set(prefixes.values())) > 1:
        return []
    return numbered_order(list(prefixes)) or list(prefixes)


def _holds_lists(column: pd.Series) -> bool:
    first = column.iloc[0]
    return isinstance(first, list | np.ndarray) or (isinstance(first, str) and first.startswith("["))


def _lists(column: pd.Series, file: Path) -> np.ndarray:
    try:
        if isinstance(column.iloc[0], str):
            column = column.map(lambda text: text.strip("[]").replace(",", " ").split())
        rows = np.array(column.tolist(), np.float32)
    except (ValueError, TypeError, AttributeError) as error:
        raise LayerlensError(
            f"`{column.name}` in {file} must hold lists of numbers, all of one length: {error}"
        ) from error
    if rows.ndim != 2:
        raise LayerlensError(f"`{column.name}` in {file} must hold one flat list of logits per row.")
    return rows


def numbers(column: pd.Series, file: Path) -> np.ndarray:
    """Text may have a decimal comma or a percent sign, but is never guessed at."""
    values = column
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype(str).str.replace("\N{MINUS SIGN}", "-")
        text = text if text.str.contains(".", regex=False).any() else text.str.replace(",", ".")
        values = pd.to_numeric(text.str.rstrip("% \N{NO-BREAK SPACE}"), errors="coerce")
        values /= np.where(text.str.endswith("%"), 100, 1)
    if values.isna().any():
        at = values.isna().to_numpy().argmax()
        place = f"Line {column.index[at]}" if column.index.name == "line" else f"Row {at}"
        raise LayerlensError(f"{place} of {file} has {column.iloc[at]!r} in `{column.name}`, which is not a number.")
    return values.to_numpy(float)


def as_classes(column: pd.Series) -> np.ndarray:
    """Whole numbers if they all are, with NaN for a blank; otherwise text."""
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype(object).fillna("").astype(str)
        if not text.str.fullmatch(r"(-?\d{1,15}(\.\d*)?([eE]\+\d\d)?)?").all():
            return text.to_numpy(str)
        column = pd.to_numeric(text.where(text != ""))
    values = column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
    return values.astype(np.int64) if values.dtype.kind == "f" and not (values % 1 != 0).any() else values


def _align(
    layer: np.ndarray, per_sample: Mapping[str, np.ndarray], layers: Sequence[str] | None, file: Path
) -> tuple[np.ndarray, list[str]]:
    """The row of each layer and sample, and the layers' names."""
    if "ids" not in per_sample:
        raise LayerlensError(
            f"{file} has a row per layer, so it needs sample ids. Name their column with --key ids=NAME."
        )
    sample, layer = pd.factorize(per_sample["ids"], use_na_sentinel=False)[0], layer.astype(str)
    found = pd.unique(layer).tolist()
    names = list(layers or numbered_order(found) or found)
    if set(names) != set(found):
        raise LayerlensError(f"{file} has the layers {some(found)}, but --layers names {some(names)}.")
    cell = pd.Index(names).get_indexer(layer) * (sample.max() + 1) + sample
    counts = np.bincount(cell, minlength=len(names) * (sample.max() + 1)).reshape(len(names), -1)
    if (counts != 1).any():
        at, who = np.argwhere(counts != 1)[0]
        raise LayerlensError(
            f"{file} has {counts[at, who]} rows for sample {per_sample['ids'][sample == who][0]} at layer {names[at]}."
        )
    place = np.argsort(cell).reshape(counts.shape)
    if not layers and not numbered_order(found) and (np.diff(place, axis=0) < 0).any():
        raise LayerlensError(f"The rows of {file} do not show the order of {some(found)}. Give it with --layers.")
    return place, names


def _same_along(values: np.ndarray, role: str, file: Path) -> np.ndarray:
    if not np.array_equal(values, np.broadcast_to(values[0], values.shape), equal_nan=values.dtype.kind == "f"):
        raise LayerlensError(
            f"In {file}, rows of one {'layer' if role == 'cost' else 'sample'} disagree about the {role}."
        )
    return values[0]
