"""Reliability bins, and the calibration errors of the top confidence."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from layerlens.analysis.inputs import as_column
from layerlens.errors import LayerlensError, require_choice

Binning = Literal["width", "mass"]

# A probability that was stored as a float32 logit comes back with its log-odds changed by up to this much.
LOGIT_ERROR = 1e-6
SMOOTH_GRID = 2048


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


def tie_starts(ordered: np.ndarray) -> np.ndarray:
    """Where each run of equal values starts in sorted confidences. Those a rounding error apart are equal."""
    is_new = np.abs(np.diff(ordered)) > (2 * LOGIT_ERROR * ordered * (1 - ordered))[1:]
    # Among millions of samples all neighbours are that close, so runs also end at fixed places, off round numbers.
    is_new |= np.diff(np.floor(ordered * 1000 + 1 / np.pi)) != 0
    return np.flatnonzero(np.concatenate([[True], is_new]))


@lru_cache(maxsize=16)
def _lower_edges(bins: int, dtype: np.dtype) -> np.ndarray:
    """In the confidences' own type, so that a float32 0.6 lies on the edge 0.6 and not just past it."""
    return np.append(-1, _just_past(np.arange(1, bins + 1) / bins)).astype(dtype)


def bin_index(confidence: np.ndarray, bins: int) -> np.ndarray:
    """Each confidence's bin, of equal width. Bins are closed on the right, and 0 falls in the first."""
    index = np.multiply(confidence, bins, dtype=float).astype(np.intp)
    if (is_on_edge := confidence <= _lower_edges(bins, confidence.dtype).take(index)).any():
        index -= is_on_edge
    return index


def group_mean(group: np.ndarray, values: np.ndarray, groups: int, count: np.ndarray | None = None) -> np.ndarray:
    """The mean of `values` in each group, NaN for an empty one."""
    count = np.bincount(group, minlength=groups) if count is None else count
    return np.bincount(group, weights=values, minlength=groups) / np.where(count, count, np.nan)


def assign_bins(confidence: np.ndarray, bins: int, binning: Binning) -> tuple[np.ndarray, np.ndarray]:
    """The edges of the bins, and each confidence's bin."""
    require_choice("binning", binning, ("width", "mass"))
    if bins < 1:
        raise LayerlensError(f"Expected at least 1 bin, but got {bins}.")
    edges = np.arange(bins + 1) / bins
    if binning == "width":
        return edges, bin_index(confidence, bins)
    # Equal confidences share a bin, so the result cannot depend on the order of the samples.
    last_in_bin = -(-np.arange(1, bins) * len(confidence) // bins) - 1
    edges[1:-1] = np.sort(confidence)[last_in_bin]
    return edges, np.searchsorted(_just_past(edges[1:-1]), confidence)


def reliability(confidence: Any, correct: Any, bins: int = 15, *, binning: Binning = "width") -> Reliability:
    """Each bin's count, mean confidence and accuracy.

    Parameters
    ----------
    confidence : array of shape (samples,)
        The probability of each predicted class.
    correct : array of shape (samples,)
        Whether that class is the label.
    bins : int
        How many bins.
    binning : str
        `width` for bins of equal width, or `mass` for bins of equally many samples.

    >>> reliability([0.2, 0.7, 0.9], [0, 1, 0], bins=2).accuracy.tolist()
    [0.0, 0.5]
    """
    confidence, correct = as_outcomes(confidence, correct)
    edges, index = assign_bins(confidence, bins, binning)
    count = np.bincount(index, minlength=bins)
    return Reliability(edges, count, *(group_mean(index, values, bins, count) for values in (confidence, correct)))


def ece(confidence: Any, correct: Any, bins: int = 15, *, binning: Binning = "width") -> float:
    """The top-label expected calibration error. The parameters are those of `reliability`.

    >>> round(ece([0.92, 1.0], [1, 0], bins=10), 6)
    0.46
    """
    confidence, correct = as_outcomes(confidence, correct)
    index = assign_bins(confidence, bins, binning)[1]
    np.add.at(gaps := np.zeros(bins), index, np.subtract(correct, confidence, dtype=float))
    return float(np.abs(gaps).sum() / len(index))


def debiased_ece(confidence: Any, correct: Any, bins: int = 15) -> float:
    """The root mean squared gap over bins of equal mass, less what sampling adds to it (Kumar et al., 2019).

    The parameters are those of `reliability`.

    >>> round(debiased_ece([0.9] * 4, [1, 1, 0, 0]), 4)
    0.2769
    """
    binned = reliability(confidence, correct, bins, binning="mass")
    # One sample cannot tell a gap from noise, so its bin adds nothing.
    count, gap, accuracy = (values[binned.count > 1] for values in (binned.count, binned.gap, binned.accuracy))
    squares = gap**2 - accuracy * (1 - accuracy) / (count - 1)
    return float(np.sqrt(max(0, count @ squares / binned.count.sum())))


def smooth_ece(confidence: Any, correct: Any) -> float:
    """The ECE with no bins, under a reflected Gaussian kernel as wide as the result (Blasiok and Nakkiran, 2024).

    The parameters are those of `reliability`.

    >>> round(smooth_ece([0.9] * 4, [1, 1, 0, 0]), 4)
    0.4
    """
    confidence, correct = as_outcomes(confidence, correct)
    residual, position = (correct - confidence) / len(correct), confidence * SMOOTH_GRID
    left = position.astype(np.intp)
    to_right = residual * (position - left)
    # On a circle of length 2, adding the mirror image reflects the kernel at both ends. That leaves the cosines.
    circle = np.bincount(left, residual - to_right, 2 * SMOOTH_GRID) + np.bincount(left + 1, to_right, 2 * SMOOTH_GRID)
    cosines = np.fft.rfft(circle).real
    decay = -0.5 * (np.pi * np.arange(len(cosines))) ** 2
    low, high = 0.0, 1.0
    while high - low > 1e-6:
        width = (low + high) / 2
        # A wide kernel leaves a smooth curve, which fewer points follow as well.
        kept = min(2 ** int(np.log2(128 / width)), SMOOTH_GRID) + 1
        error = float(np.abs(np.fft.irfft(cosines[:kept] * np.exp(decay[:kept] * width**2))).sum())
        # The error falls as the kernel widens, so the answer lies between the two.
        low, high = max(low, min(width, error)), min(high, max(width, error))
    return (low + high) / 2


def as_outcomes(confidence: Any, correct: Any) -> tuple[np.ndarray, np.ndarray]:
    """Checked confidences, and as many outcomes."""
    confidence = as_fractions(confidence, None, "confidence")
    return confidence, as_fractions(correct, len(confidence), "correct")


def as_fractions(values: Any, count: int | None, name: str) -> np.ndarray:
    column = as_column(values, count, name)
    if not len(column) or column.dtype.kind not in "biuf":
        raise LayerlensError(f"Expected {name} to hold numbers, but got {len(column)} of type {column.dtype}.")
    if column.dtype != bool and not (column.min() >= 0 and column.max() <= 1):
        raise LayerlensError(
            f"Expected {name} to lie between 0 and 1, but it runs from {column.min()} to {column.max()}."
        )
    return column if column.dtype.kind == "f" else column.astype(np.float64)
