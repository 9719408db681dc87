"""Reliability bins and the calibration errors read from them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from layerlens.analysis.inputs import as_column
from layerlens.errors import LayerlensError, require_choice

Binning = Literal["width", "mass"]

# A probability that was stored as a float32 logit comes back with its log-odds changed by up to this much.
LOGIT_ERROR = 1e-6


@dataclass(frozen=True)
class Reliability:
    """Per bin: the count, mean confidence and accuracy. An empty bin has count 0 and NaN means."""

    edges: np.ndarray
    count: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray

    @property
    def gap(self) -> np.ndarray:
        return np.abs(self.accuracy - self.confidence)

    @property
    def ece(self) -> float:
        return float((self.count * self.gap)[self.count > 0].sum() / self.count.sum())

    @property
    def mce(self) -> float:
        return float(np.nanmax(self.gap))


def _just_past(edges: np.ndarray) -> np.ndarray:
    """Forests and nearest neighbours give confidences on the edges, which must not cross them by a rounding error."""
    return edges + LOGIT_ERROR * edges * (1 - edges)


def bin_index(confidence: np.ndarray, bins: int) -> np.ndarray:
    """Each confidence's bin, of equal width. Bins are closed on the right, and 0 falls in the first."""
    # In the confidences' own type, so that a float32 0.6 lies on the edge 0.6 and not just past it.
    edges = _just_past(np.arange(bins + 1) / bins).astype(confidence.dtype)
    edges[0] = -1
    index = np.multiply(confidence, bins, dtype=float).astype(np.intp)
    return np.subtract(index, confidence <= edges.take(index), out=index)


def group_mean(group: np.ndarray, values: np.ndarray, groups: int, count: np.ndarray | None = None) -> np.ndarray:
    """The mean of `values` in each group, NaN for an empty one."""
    count = np.bincount(group, minlength=groups) if count is None else count
    return np.bincount(group, weights=values, minlength=groups) / np.where(count, count, np.nan)


def reliability(confidence: Any, correct: Any, bins: int = 15, *, binning: Binning = "width") -> Reliability:
    """Bin top-label confidences, of shape (samples,), into bins of equal width or equal mass.

    >>> reliability([0.2, 0.7, 0.9], [0, 1, 0], bins=2).accuracy.tolist()
    [0.0, 0.5]
    """
    require_choice("binning", binning, ("width", "mass"))
    if bins < 1:
        raise LayerlensError(f"Expected at least 1 bin, but got {bins}.")
    confidence = as_fractions(confidence, None, "confidence")
    correct = as_fractions(correct, len(confidence), "correct")
    edges = np.arange(bins + 1) / bins
    if binning == "mass":
        # Equal confidences share a bin, so the result cannot depend on the order of the samples.
        last_in_bin = -(-np.arange(1, bins) * len(confidence) // bins) - 1
        edges[1:-1] = np.sort(confidence)[last_in_bin]
        index = np.searchsorted(_just_past(edges[1:-1]), confidence)
    else:
        index = bin_index(confidence, bins)
    count = np.bincount(index, minlength=bins)
    return Reliability(edges, count, *(group_mean(index, values, bins, count) for values in (confidence, correct)))


def ece(confidence: Any, correct: Any, bins: int = 15, *, binning: Binning = "width") -> float:
    """The top-label expected calibration error. Both arrays have shape (samples,).

    >>> round(ece([0.92, 1.0], [1, 0], bins=10), 6)
    0.46
    """
    return reliability(confidence, correct, bins, binning=binning).ece


def as_fractions(values: Any, count: int | None, name: str) -> np.ndarray:
    column = as_column(values, count, name)
    if not len(column) or column.dtype.kind not in "biuf":
        raise LayerlensError(f"Expected {name} to hold numbers, but got {len(column)} of type {column.dtype}.")
    if column.dtype != bool and not (column.min() >= 0 and column.max() <= 1):
        raise LayerlensError(
            f"Expected {name} to lie between 0 and 1, but it runs from {column.min()} to {column.max()}."
        )
    return column if column.dtype.kind == "f" else column.astype(np.float64)
