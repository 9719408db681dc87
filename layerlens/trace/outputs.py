"""Model outputs as users pass them: which axis is which, and reading them in blocks."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from layerlens.analysis.inputs import as_array
from layerlens.errors import LayerlensError, require_choice
from layerlens.files.mapped import take
from layerlens.limits import require_within_limit
from layerlens.trace.probabilities import are_probabilities, log_probabilities, tiles

__all__ = ["Order", "are_probabilities", "class_count", "last_predictions", "logit_layers", "per_layer", "take_rows"]

Order = Literal["layers-first", "samples-first"]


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
        array = as_array(values, keep_text=True)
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
    """Each of shape (samples, classes), or (samples, 1) for a binary classifier with one output."""
    is_list_of_layers = isinstance(logits, list | tuple) and logits and getattr(logits[0], "ndim", 0) == 2
    if not is_list_of_layers:
        logits = as_array(logits)
        logits = logits[:, None] if logits.ndim == 1 else logits
    layers = per_layer(logits, 2, samples, order, "logits")
    if any(layer.dtype.kind not in "iuf" for layer in layers):
        raise LayerlensError(f"Expected the logits to be numbers, but they are of type {layers[0].dtype}.")
    require_within_limit("classes", layers[0].shape[1])
    return layers


def class_count(layers: Sequence[np.ndarray]) -> int:
    return max(layers[0].shape[1], 2)


def take_rows(layers: Sequence[np.ndarray], totals: Sequence[int] | None, rows: np.ndarray) -> np.ndarray:
    """The float32 logits (layers, samples, classes) of these samples. One logit z becomes (0, z).

    `totals` says that the layers hold probabilities, and what each one's sum to.
    """
    block = np.empty((len(layers), len(rows), class_count(layers)), np.float32)
    block[..., 0] = 0
    with np.errstate(over="ignore"):
        for at, layer in enumerate(layers):
            values = log_probabilities(take(layer, rows), totals[at]) if totals else take(layer, rows)
            block[at, :, -values.shape[1] :] = values
    return block


def last_predictions(layers: Sequence[np.ndarray], totals: Sequence[int] | None) -> np.ndarray:
    """The class that the last layer gives each sample."""
    if layers[-1].shape[1] == 1:
        return take_rows(layers[-1:], totals and totals[-1:], np.arange(len(layers[-1])))[0].argmax(axis=1)
    return np.concatenate([tile.argmax(axis=1) for tile in tiles(layers[-1])])
