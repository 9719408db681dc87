"""How much of an ECE is sampling noise: its interval, and the floor that a calibrated model would reach."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from layerlens.analysis.calibration import Binning, as_outcomes, assign_bins
from layerlens.analysis.inputs import as_column
from layerlens.analysis.uncertainty import RESAMPLES, Bootstrap, percentiles

# A bin's gap has a known sign once it is this many standard errors from 0.
CLEAR_GAP = 3
LINEUPS = 8


class EceEstimate(NamedTuple):
    """An ECE, its 95% interval, and its noise floor. An ECE at or below the floor is no evidence of miscalibration."""

    ece: float
    low: float
    high: float
    floor: float


def estimate_ece(
    confidence: Any, correct: Any, bins: int = 15, *, binning: Binning = "width", groups: Any = None, seed: int = 0
) -> EceEstimate:
    """The ECE, with its interval and its noise floor.

    Parameters
    ----------
    confidence, correct, bins, binning
        As for `reliability`.
    groups : array of shape (samples,), optional
        Equal for samples that are not independent, such as one patient's.
    seed : int
        Decides the resamples and the simulation.

    >>> estimate = estimate_ece([0.7] * 100, [1] * 65 + [0] * 35)
    >>> round(estimate.ece, 2), round(estimate.floor, 2)
    (0.05, 0.09)
    """
    confidence, correct = as_outcomes(confidence, correct)
    units = None if groups is None else as_column(groups, len(correct), "groups")
    index = assign_bins(confidence, bins, binning)[1]
    return estimate_binned(confidence, correct, index, Bootstrap(np.arange(len(correct)), units, seed))


def estimate_binned(
    confidence: np.ndarray, correct: np.ndarray, index: np.ndarray, bootstrap: Bootstrap, with_floor: bool = True
) -> EceEstimate:
    """The same, given each sample's bin. Most of the time goes to the floor."""
    is_used = np.bincount(index) > 0
    index, bins = (np.cumsum(is_used) - 1).take(index), int(is_used.sum())
    residual = correct - confidence
    gaps = np.bincount(index, residual) / len(index)
    ece, errors = float(np.abs(gaps).sum()), bootstrap.errors(residual, index, bins)
    # Noise in a bin with no real gap can only add to the ECE. Percentiles of resampled ECEs would add it once more,
    # and never reach 0. So the lower end takes off all the noise of each bin whose sign is in doubt.
    signed = np.sign(gaps, dtype=np.float32)[:, None] * errors
    in_doubt = np.abs(gaps) <= CLEAR_GAP * errors.std(axis=1)
    low = ece - percentiles(np.where(in_doubt[:, None], np.abs(errors), signed).sum(axis=0), 97.5)[0]
    high = ece - percentiles(signed.sum(axis=0), 2.5)[0]
    floor = _independent_floor(confidence, index, bootstrap.seed) if with_floor else np.nan
    if with_floor and bootstrap.is_grouped:
        ungrouped = bootstrap.ungrouped.errors(residual, index, bins)
        noise, independent_noise = (percentiles(np.abs(each).sum(axis=0), 95)[0] for each in (errors, ungrouped))
        floor *= np.maximum(noise / max(independent_noise, 1e-12), 1)
    # Resamples cannot vary in a bin with no mistake. The floor knows better, and so does the rule of three.
    low, high = 0 if ece <= floor else low, np.maximum(high, 3 / bootstrap.units)
    return EceEstimate(ece, float(np.clip(low, 0, ece)), float(np.clip(high, ece, 1)), float(floor))


def _independent_floor(confidence: np.ndarray, index: np.ndarray, seed: int) -> float:
    """The 95th percentile of the ECE, when each sample is right with the probability that it claims.

    Only a bin's count of mistakes matters. It is drawn whole, from the binomial of the same mean and variance.
    """
    count, right, squares = (np.bincount(index, weights) for weights in (None, confidence, confidence**2))
    # Counting the rarer outcome gets the skew right too.
    is_mostly_right = right > count / 2
    mean = np.where(is_mostly_right, count - right, right).clip(0)
    squares = np.where(is_mostly_right, count - 2 * right + squares, squares)
    trials = np.clip(np.round(mean**2 / squares.clip(1e-12)), np.floor(mean) + 1, count).astype(np.int64)
    # Rounded, so that the order of a sum cannot change the draws.
    chance = (mean / trials).astype(np.float32)
    random = np.random.default_rng(seed)
    drawn = random.binomial(trials[:, None], chance[:, None], (len(count), RESAMPLES))
    # The bins are independent, so their draws can be lined up in other ways too. That sharpens the tail for free.
    noise = sliding_window_view(np.tile(np.abs(drawn - mean[:, None]), 2), RESAMPLES, axis=1)
    lineups = random.integers(RESAMPLES, size=(LINEUPS, len(count)))
    totals = np.concatenate([noise[np.arange(len(count)), starts].sum(axis=0) for starts in lineups])
    # An ECE that ties with the floor must not pass it by a rounding error.
    return percentiles(totals, 95)[0] / len(index) + 1e-9
