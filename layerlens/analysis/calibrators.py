"""Calibrators. Each is one function, which is fitted on one layer's logits and returns a map to new logits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from layerlens.analysis.inputs import as_array, as_logits
from layerlens.analysis.isotonic import fit_isotonic
from layerlens.analysis.temperature import fit_temperature
from layerlens.analysis.vector_scaling import fit_vector_scaling
from layerlens.errors import LayerlensError

Map = Callable[[np.ndarray], Any]
Fit = Callable[[np.ndarray, np.ndarray], Map]
Function = TypeVar("Function", bound=Fit)

# The transforms of a trace that learn nothing from its labels.
UNFITTED = ("product", "caching", "ensemble", "laplace")
CALIBRATORS: dict[str, Fit] = {"temperature": fit_temperature, "vector": fit_vector_scaling, "isotonic": fit_isotonic}
_TAKEN = ("none", "scaled", *UNFITTED, *CALIBRATORS)


def calibrator(name: str) -> Callable[[Function], Function]:
    """Add a calibrator, or replace the one that you gave this name before.

    Decorate a function of one layer's labelled `cal` samples: logits (samples, classes) and labels (samples,). It
    returns a function from such logits to new logits, which may be called on several threads at once.

    Parameters
    ----------
    name : str
        Its name in `tables.calibration`, `trace.calibrated` and `analyze(on=...)`.

    Examples
    --------
    >>> @calibrator("halved")
    ... def halved(logits, labels):
    ...     return lambda new_logits: new_logits / 2
    >>> del CALIBRATORS["halved"]
    """
    if not isinstance(name, str) or not re.fullmatch(r"[^\W_][\w-]*", name):
        raise LayerlensError(
            f'A calibrator needs a name of letters, digits, - and _, as in @calibrator("mine"), but got {name!r}.'
        )
    if name.lower() in _TAKEN:
        raise LayerlensError(f"The name `{name}` is built in. Give your calibrator another.")

    def register(fit: Function) -> Function:
        CALIBRATORS[name] = _checked(name, fit)
        return fit

    return register


def _checked(name: str, fit: Fit) -> Fit:
    """A user's function gets copies, which it may change, and what it returns must be logits."""

    def checked_fit(logits: np.ndarray, labels: np.ndarray) -> Map:
        apply = fit(logits.copy(), labels.copy())
        if not callable(apply):
            raise LayerlensError(f"`{name}` must return a function of new logits, not {type(apply).__name__}.")

        def checked_map(new_logits: np.ndarray) -> np.ndarray:
            result = as_array(apply(np.array(new_logits, np.float32)))
            if result.shape != new_logits.shape:
                raise LayerlensError(f"`{name}` turned logits of shape {new_logits.shape} into shape {result.shape}.")
            if not np.isfinite(result.max(axis=1)).all():
                raise LayerlensError(f"`{name}` returned a row of logits that holds NaN or +inf, or is all -inf.")
            return result

        tried = checked_map(logits[:256])
        if tried.min() >= 0 and np.allclose(tried.sum(axis=1), 1, atol=1e-3):
            raise LayerlensError(f"`{name}` returns probabilities, where logits are expected. Return their np.log.")
        return checked_map

    return checked_fit


@dataclass(frozen=True)
class FittedCalibrator:
    """A calibrator, fitted to each of a trace's layers. `layers[i]` maps the logits (samples, classes) of layer i."""

    name: str
    layers: Sequence[Map]
    classes: int

    def __call__(self, logits: Any, layer: int | None = None) -> np.ndarray:
        """Calibrated logits of the same shape. Their softmax is the calibrated probabilities.

        Parameters
        ----------
        logits : array of shape (layers, samples, classes)
            Or (samples, classes), for one layer.
        layer : int, optional
            Which layer that is. -1 is the last.
        """
        logits, depth = as_array(logits), len(self.layers)
        if logits.ndim == 2 and layer is None and depth == 1:
            layer = 0
        leading = (depth,) if layer is None else ()
        if logits.ndim < 2 or logits.shape != (*leading, logits.shape[-2], self.classes):
            raise LayerlensError(
                f"Expected logits of shape ({depth}, samples, {self.classes}), or (samples, {self.classes}) with "
                f"layer=, but got {logits.shape}."
            )
        if layer is None:
            return self.on_first_layers(logits)
        if not -depth <= layer < depth:
            raise LayerlensError(f"There is no layer {layer}: the calibrator has layers 0 to {depth - 1}.")
        return np.asarray(self.layers[layer](as_logits(logits)), np.float32)

    def on_first_layers(self, logits: np.ndarray) -> np.ndarray:
        """For the layers that a running model has reached."""
        result = np.empty(logits.shape, np.float32)
        for apply, scores, out in zip(self.layers, logits, result, strict=False):
            out[:] = apply(scores)
        return result
