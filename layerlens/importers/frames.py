"""Tables from pandas, one row per sample or per sample and layer, with logits or only a prediction and confidence."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import folded
from layerlens.analysis.parallel import spans
from layerlens.errors import LayerlensError, some
from layerlens.files.mapped import CHUNK_VALUES, spilled, take
from layerlens.importers.columns import as_classes, holds_lists, lists, numbers
from layerlens.importers.roles import ask_for, assign_roles, numbered_order

CLASS_COLUMN = re.compile(r"(?:logits?|probs?|probability|scores?)[_ .-]?(.+)|(?:[pz]_?)?(\d+)", re.IGNORECASE)


def frame_arguments(
    chunks: Iterator[pd.DataFrame], chosen: Mapping[str, str], layers: Sequence[str] | None, file: Path
) -> tuple[dict[str, Any], list[str]]:
    """The arguments of `Trace.from_logits` or `Trace.from_predictions`, and the columns that were not used.

    Of the table's `chunks`, only the narrow columns are kept in memory.
    """
    first = next(chunks, pd.DataFrame())
    if first.columns.has_duplicates or first.empty:
        raise LayerlensError(f"{file} must have rows, and no two columns of one name. It has: {some(first.columns)}.")
    roles = assign_roles(first.columns, chosen, file)
    others = [name for name in first.columns if not any(name in found for found in roles.values())]
    names = roles.pop("logits", None) or _logit_columns(first, others)
    if not names and (lacking := [role for role in ("prediction", "confidence") if role not in roles]):
        raise ask_for(lacking[0] if len(lacking) == 1 else "logits", first.columns, file)
    kept = []

    def each_chunk() -> Iterator[pd.DataFrame]:
        for chunk in chain([first], chunks):
            kept.append(chunk[list(dict.fromkeys(found[0] for found in roles.values()))].copy())
            yield chunk[names]

    values, arguments = _logits(first[names], each_chunk(), file)
    narrow = pd.concat(kept)
    columns = {role: narrow[found[0]] for role, found in roles.items()}
    if not names:
        values["prediction"] = as_classes(columns["prediction"])[None]
        values["confidence"] = numbers(columns["confidence"].to_frame(), file).T
    per_sample: dict[str, np.ndarray] = {
        role: as_classes(columns[role]) for role in ("labels", "ids", "split") if role in columns
    }
    if "split" in per_sample:
        per_sample["split"] = np.char.lower(per_sample["split"].astype(str))
    if "layers" in columns:
        if any(len(array) > 1 for array in values.values()):
            raise LayerlensError(f"{file} has a row per layer, so choose one of {some(names)} with --key logits=NAME.")
        place, arguments["layers"] = _align(as_classes(columns["layers"]), per_sample, layers, file)
        values = {role: _gathered(array[0], place) for role, array in values.items()}
        ids = per_sample["ids"][place[0]]
        per_sample = {role: _same_along(array[place], role, ids, file) for role, array in per_sample.items()}
        if "cost" in columns:
            cost = numbers(columns["cost"].to_frame(), file)[place, 0]
            arguments["cost"] = _same_along(cost.T, "cost", arguments["layers"], file)
    if "labels" in per_sample and _are_own_numbers(arguments.get("classes", [])):
        per_sample["labels"] = np.char.replace(per_sample["labels"].astype(str), ".0", "")
    unused = [name for name in others if name not in names]
    return arguments | values | per_sample | {"order": "layers-first"}, unused


def _logits(
    first: pd.DataFrame, chunks: Iterator[pd.DataFrame], file: Path
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """From a column of lists per layer, or a column of numbers per class. Also gives the names that those stand for."""
    if not (names := list(first)):
        deque(chunks, 0)
        return {}, {}
    if holds_lists(first[names[0]]):
        length = lists(first[names[0]].head(1), file).shape[1]
        logits = spilled(np.stack([lists(chunk[name], file, length) for name in names], axis=1) for chunk in chunks)
        return {"logits": logits.swapaxes(0, 1)}, {"layers": names} if len(names) > 1 else {}
    logits = spilled(numbers(chunk, file) for chunk in chunks)
    return {"logits": logits[None]}, {"classes": [(_split_name(name) or ("", name))[1] for name in names]}


def _gathered(values: np.ndarray, place: np.ndarray) -> np.ndarray:
    """`values[place]`, on disk if they are logits."""
    if values.ndim == 1:
        return values[place]
    chunks = spans(place.size, CHUNK_VALUES // values.shape[1])
    return spilled(take(values, place.ravel()[rows]) for rows in chunks).reshape(*place.shape, -1)


def _are_own_numbers(classes: Sequence[str]) -> bool:
    """Classes numbered otherwise than from 0, so that a label names a column and is not its position."""
    return all(map(str.isdecimal, classes)) and list(map(int, classes)) != list(range(len(classes)))


def _split_name(column: str) -> tuple[str, str] | None:
    """The prefix and the class of a name like logit_3."""
    match = CLASS_COLUMN.fullmatch(column)
    return (column[: match.start(match.lastindex or 0)].lower(), match[1] or match[2]) if match else None


def _logit_columns(frame: pd.DataFrame, others: list[str]) -> list[str]:
    if listed := [name for name in others if holds_lists(frame[name])]:
        return listed if len(listed) == 1 else numbered_order(listed) or []
    prefixes = {name: parts[0] for name in others if (parts := _split_name(name))}
    if len(prefixes) < 2 or len(set(prefixes.values())) > 1:
        return []
    return numbered_order(list(prefixes)) or list(prefixes)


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


def _same_along(values: np.ndarray, role: str, owners: Any, file: Path) -> np.ndarray:
    """The one value of each column, which belongs to one of `owners`: samples, or layers for the cost."""
    for row, at in np.argwhere((values != values[0]) & ~(pd.isna(values) & pd.isna(values[0]))):
        if folded(first := str(values[0, at])) != folded(other := str(values[row, at])):
            raise LayerlensError(
                f"In {file}, the rows of {'layer' if role == 'cost' else 'sample'} {owners[at]} disagree about the "
                f"{role}: {first!r} and {other!r}."
            )
    return values[0]
