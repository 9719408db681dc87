"""Model outputs as users pass them: which axis is which, whether they are probabilities, and reading them in blocks."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from layerlens.analysis.inputs import as_array
from layerlens.analysis.parallel import TILE_VALUES, spans
from layerlens.errors import LayerlensError, require_choice
from layerlens.files.mapped import take
from layerlens.limits import require_within_limit

Order = Literal["layers-first", "samples-first"]

# Loose enough for probabilities that were stored in bfloat16 or rounded to a few decimals.
SUM_TOLERANCE = 0.01


def per_layer(values: Any, dimensions: int, samples: int | None, order: str | None, what: str) -> list[np.ndarray]:
    """Views of each layer's values, which have `dimensions` axes. `samples` tells layers and samples apart."""
    if order is not None:
        require_choice("order", order, ("layers-first", "samples-first"))
    if isinstance(values, list | tuple) and values and all(getattr(v, "ndim", 0) == dimensions for v in values):
        layers = [as_array(layer) for layer in values]
        if len(shapes := {layer.shape for layer in layers}) > 1:
            raise LayerlensError(f"Every layer's {what} must have one shape, but they have {sorted(shapes)}.")
        if len(layers) == samples and order != "layers-first":
            return per_layer(np.stack(layers), dimensions, samples, order, what)
    else:
        array = as_array(values)
        array = array[None] if array.ndim == dimensions else _layers_first(array, dimensions, samples, order, what)
        require_within_limit("layers", len(array))
        layers = list(array)
    require_within_limit("layers", len(layers))
    if not layers or not layers[0].size:
        raise LayerlensError(f"The {what} are empty.")
    if samples is not None and len(layers[0]) != samples:
        raise LayerlensError(
            f"There are {samples:,} labels, but the {what} have shape {(len(layers), *layers[0].shape)}."
        )
    return layers


def _layers_first(array: np.ndarray, dimensions: int, samples: int | None, order: str | None, what: str) -> np.ndarray:
    if array.ndim != dimensions + 1:
        axes = "(layers, samples, classes)" if dimensions == 2 else "(layers, samples)"
        raise LayerlensError(f"Expected {what} of shape {axes}, but got {array.shape}.")
    first, second = array.shape[:2]
    # Without labels, only the usual case of more samples than layers is taken as given.
    if order is None and second > 1 and (first == second == samples or (samples is None and first >= second)):
        raise LayerlensError(
            f"The {what}, of shape {array.shape}, could have layers or samples first. "
            "Say which, with --order (order= in Python) layers-first or samples-first."
        )
    return array.swapaxes(0, 1) if order == "samples-first" or (order is None and second != samples == first) else array


def logit_layers(logits: Any, samples: int | None, order: str | None) -> list[np.ndarray]:
    layers = per_layer(logits, 2, samples, order, "logits")
    if layers[0].shape[1] < 2 or any(layer.dtype.kind not in "iuf" for layer in layers):
        raise LayerlensError(
            f"Expected numbers for at least 2 classes, but the logits are {layers[0].dtype} for {layers[0].shape[1]}. "
            "For one logit z of a binary classifier, give (0, z)."
        )
    require_within_limit("classes", layers[0].shape[1])
    return layers


def take_rows(layers: Sequence[np.ndarray], rows: np.ndarray, logarithm: bool) -> np.ndarray:
    """The float32 logits (layers, samples, classes) of these samples."""
    block = np.empty((len(layers), len(rows), layers[0].shape[1]), np.float32)
    with np.errstate(divide="ignore", over="ignore"):
        for layer, out in zip(layers, block, strict=True):
            out[:] = np.log(take(layer, rows), dtype=float) if logarithm else take(layer, rows)
    return block


def are_probabilities(rows: np.ndarray, *, logs: bool = False) -> bool:
    """Whether every row of (samples, classes), or its exponential, is non-negative and sums to 1."""

    def holds(tile: np.ndarray) -> bool:
        with np.errstate(over="ignore", invalid="ignore"):
            tile = np.exp(tile, dtype=np.float32) if logs else tile
            return bool(tile.min() >= 0 and np.abs(tile.sum(axis=1, dtype=float) - 1).max() < SUM_TOLERANCE)

    return all(
        holds(take(rows, np.arange(tile.start, tile.stop))) for tile in spans(len(rows), TILE_VALUES // rows.shape[1])
    )


def check_probabilities(values: Sequence[np.ndarray], layers: Sequence[str], declared: bool) -> None:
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
