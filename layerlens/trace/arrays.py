"""Checks on the labels, ids, splits, names and costs that a trace is made from."""

from typing import Any

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.inputs import UNLABELLED, as_array, as_column, as_labels, find_labels, folded, label_lookup
from layerlens.analysis.seeding import seeded_share
from layerlens.errors import LayerlensError, some
from layerlens.limits import require_within_limit

NO_LABEL = ("", "None", "nan", "<NA>", "-1", "-100")
SPLIT_WORDS = {"cal": "cal", "calibration": "cal", "val": "cal", "validation": "cal", "test": "test"}


def as_names(values: Any, count: int, what: str, default: str) -> tuple[str, ...]:
    if values is None:
        return tuple(map(default.format, range(count)))
    names = as_array(values).reshape(-1)
    if len(names) != count:
        raise LayerlensError(f"Expected {count:,} {what} names, to match the logits, but got {len(names):,}.")
    return tuple(_as_text(names).tolist())


def labels_among(values: Any, count: int, classes: tuple[str, ...]) -> np.ndarray:
    """Labels from class indices or class names, or from nothing."""
    if values is None:
        return np.full(count, UNLABELLED)
    column = as_column(values, count, "labels")
    if column.dtype.kind not in "OSU":
        return as_labels(column, count, len(classes))
    names, inverse = np.unique(_as_text(column), return_inverse=True)
    label_of = dict.fromkeys(NO_LABEL, UNLABELLED)
    found = find_labels(names.tolist(), label_of | label_lookup(classes))
    if unknown := [name for name, label in zip(names.tolist(), found, strict=True) if label is None]:
        raise LayerlensError(
            f"The label {unknown[0]!r} is not one of the classes {some(classes)}. "
            "Correct it, or give the names, in the order of the logits, with --classes."
        )
    return np.array(found, np.int64)[inverse]


def classes_in(*columns: np.ndarray) -> list[str]:
    """With no logits to count them, the classes are those that the predictions and labels show."""
    if any(column.dtype.kind in "OSU" for column in columns):
        names = sorted({name for column in columns for name in np.unique(_as_text(column)).tolist()} - set(NO_LABEL))
        if all(column.dtype.kind in "OSU" for column in columns):
            return sorted({folded(name): name for name in names}.values())
        odd = next((name for name in names if not name.removesuffix(".0").isdecimal()), names[0])
        raise LayerlensError(f"Predictions and labels must both be numbers or both be names, but one is {odd!r}.")
    highest = max(int(as_labels(column.reshape(-1), None, None).max()) for column in columns)
    require_within_limit("classes", highest + 1)
    return list(map(str, range(max(2, highest + 1))))


def as_ids(values: Any, count: int) -> np.ndarray:
    if values is None:
        return np.arange(count)
    ids = as_column(values, count, "sample ids")
    ids = ids.astype(np.int64) if ids.dtype.kind in "iu" else _as_text(ids)
    distinct, repeats = np.unique(ids, return_counts=True)
    if len(distinct) < count:
        raise LayerlensError(f"The sample id {distinct[repeats.argmax()]} occurs {repeats.max()} times. Keep one.")
    return ids if ids.dtype.kind == "i" else ids.astype(object)


def as_split(values: Any, ids: np.ndarray, seed: int) -> np.ndarray:
    """`cal` or `test` per sample. With nothing given, a seeded half each."""
    if values is None:
        return np.where(seeded_share(ids, 0.5, seed, "cal"), "cal", "test")
    values = np.full(len(ids), values) if isinstance(values, str) else values
    words, inverse = np.unique(_as_text(as_column(values, len(ids), "split")), return_inverse=True)
    if unknown := [word for word in words.tolist() if word.strip().lower() not in SPLIT_WORDS]:
        raise LayerlensError(
            f"A split must be `cal` or `test`, but one is {unknown[0]!r}. Leave out samples that trained the model."
        )
    return np.array([SPLIT_WORDS[word.strip().lower()] for word in words])[inverse]


def as_costs(cumulative: Any, layers: int) -> Costs:
    """Heads cost nothing, and the last cost is the plain model's. With nothing given, layers count equally."""
    if cumulative is None:
        return Costs((1.0,) * layers, (0.0,) * layers, layers, "layers")
    costs = as_array(cumulative).reshape(-1)
    usable = costs.dtype.kind in "iuf" and len(costs) == layers and np.isfinite(costs).all()
    if not usable or costs[-1] <= 0 or (stages := np.diff(costs.astype(float), prepend=0)).min() < 0:
        raise LayerlensError(
            f"Expected {layers} cumulative costs, one per layer, that never fall and end above 0, "
            f"but got {np.array2string(costs, threshold=16)}."
        )
    return Costs(tuple(stages.tolist()), (0.0,) * layers, float(costs[-1]), "imported")


def _as_text(values: np.ndarray) -> np.ndarray:
    return np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
