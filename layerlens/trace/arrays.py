"""Checks on the arrays that a trace is made from."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.inputs import UNLABELLED, as_array, as_column, as_labels
from layerlens.analysis.parallel import TILE_VALUES, spans
from layerlens.analysis.seeding import seeded_share
from layerlens.errors import LayerlensError, require_choice
from layerlens.limits import require_within_limit

Order = Literal["layers-first", "samples-first"]

SPLIT_WORDS = {"cal": "cal", "calibration": "cal", "val": "cal", "validation": "cal", "test": "test"}
# Loose enough for probabilities that were stored in bfloat16 or rounded to a few decimals.
SUM_TOLERANCE = 0.01


def layers_first(logits: Any, samples: int | None, order: str | None) -> np.ndarray:
    """A view of shape (layers, samples, classes). `samples` tells the first two axes apart."""
    listed = isinstance(logits, list | tuple) and all(hasattr(layer, "shape") for layer in logits)
    array = as_array(logits)
    if array.dtype.kind not in "iuf" or array.ndim not in (2, 3) or array.shape[-1] < 2 or not array.size:
        raise LayerlensError(
            "Expected logits to be numbers of shape (layers, samples, classes), with at least 2 classes, "
            f"but got {array.dtype} of shape {array.shape}."
        )
    if order is not None:
        require_choice("order", order, ("layers-first", "samples-first"))
    if array.ndim == 2:
        array = array[None]
    elif order is None and not listed and samples is not None and array.shape[0] == array.shape[1] == samples > 1:
        raise LayerlensError(
            f"Logits of shape {array.shape} could have layers or samples first. "
            "Say which, with --order (order= in Python) layers-first or samples-first."
        )
    elif order == "samples-first" or (order is None and array.shape[1] != samples == array.shape[0]):
        array = array.swapaxes(0, 1)
    if samples is not None and array.shape[1] != samples:
        raise LayerlensError(f"There are {samples:,} labels, but the logits have shape {as_array(logits).shape}.")
    require_within_limit("layers", array.shape[0])
    require_within_limit("classes", array.shape[2])
    return array


def are_probabilities(rows: np.ndarray, *, logs: bool = False) -> bool:
    """Whether every row of (samples, classes), or its exponential, is non-negative and sums to 1."""

    def holds(tile: np.ndarray) -> bool:
        with np.errstate(over="ignore", invalid="ignore"):
            tile = np.exp(tile, dtype=np.float32) if logs else tile
            return bool(tile.min() >= 0 and np.abs(tile.sum(axis=1, dtype=float) - 1).max() < SUM_TOLERANCE)

    return all(holds(rows[tile]) for tile in spans(len(rows), TILE_VALUES // rows.shape[1]))


def check_probabilities(values: np.ndarray, layers: Sequence[str], declared: bool) -> None:
    for name, rows in zip(layers, values, strict=True):
        if declared and not are_probabilities(rows):
            raise LayerlensError(
                f"Layer {name} was declared to hold probabilities, but not every row is non-negative and sums to 1."
            )
        if not declared and are_probabilities(rows):
            raise LayerlensError(
                f"Every row of layer {name} is non-negative and sums to 1, so it holds probabilities, not logits. "
                "Declare that with --probabilities (probabilities=True in Python)."
            )


def as_names(values: Any, count: int, what: str, default: str) -> tuple[str, ...]:
    if values is None:
        return tuple(map(default.format, range(count)))
    names = as_array(values).reshape(-1)
    if len(names) != count:
        raise LayerlensError(f"There are {len(names)} {what} names for {count} {what} in the logits.")
    return tuple(_as_text(names).tolist())


def labels_among(values: Any, count: int, classes: tuple[str, ...]) -> np.ndarray:
    """Labels from class indices or class names, or from nothing."""
    if values is None:
        return np.full(count, UNLABELLED)
    column = as_column(values, count, "labels")
    if column.dtype.kind not in "OSU":
        return as_labels(column, count, len(classes))
    names, inverse = np.unique(_as_text(column), return_inverse=True)
    label_of = dict.fromkeys(("", "None", "nan", "<NA>", "-1", "-100"), UNLABELLED)
    label_of |= {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in names.tolist() if name not in label_of]:
        raise LayerlensError(
            f"The label {unknown[0]!r} is not a class name. Give `classes`, the names in the order of the logits."
        )
    return np.array([label_of[name] for name in names], np.int64)[inverse]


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
