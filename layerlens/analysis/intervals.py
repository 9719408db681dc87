"""Prediction intervals for regression, from each exit's posterior `mean` and `variance` (layers, samples)."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from layerlens.analysis.conformal import conformal_threshold, require_enough
from layerlens.analysis.seeding import mix, normal


@dataclass(frozen=True)
class Intervals:
    """Both ends are NaN for an empty interval."""

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def between(cls, lower: np.ndarray, upper: np.ndarray) -> "Intervals":
        exists = lower <= upper
        return cls(np.where(exists, lower, np.nan), np.where(exists, upper, np.nan))

    @property
    def empty(self) -> np.ndarray:
        return np.isnan(self.lower)

    @property
    def width(self) -> np.ndarray:
        return np.where(self.empty, 0, self.upper - self.lower)

    def contains(self, targets: np.ndarray) -> np.ndarray:
        return (self.lower <= targets) & (targets <= self.upper)

    def intersected(self) -> "Intervals":
        """With those of all earlier exits."""
        return Intervals.between(np.maximum.accumulate(self.lower), np.minimum.accumulate(self.upper))


def likelihood_ratio_set(
    mean: np.ndarray, variance: np.ndarray, noise: np.ndarray, drawn: np.ndarray, alpha: float
) -> Intervals:
    """{y : R[t](y) <= 1 / alpha} at each exit t, given the posterior draws. Not intersected."""
    s2, q = noise[:, None], noise[:, None] + variance
    # Around the first exit's mean, so that large targets do not cancel in the squares.
    origin = mean[0]
    mean, drawn = mean - origin, drawn - origin
    a = np.cumsum(variance / (s2 * q), axis=0) / 2
    b = np.cumsum(mean / q - drawn / s2, axis=0)
    c = np.log(alpha) + np.cumsum(drawn**2 / (2 * s2) - mean**2 / (2 * q) - np.log1p(variance / s2) / 2, axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        far = -(b + np.copysign(np.sqrt(b**2 - 4 * a * c), b)) / 2
        roots = np.sort([far / a, c / far], axis=0)
    return Intervals.between(np.where(a > 0, roots[0], -np.inf) + origin, np.where(a > 0, roots[1], np.inf) + origin)


def avcs_intervals(
    mean: np.ndarray, variance: np.ndarray, noise: np.ndarray, keys: np.ndarray, alpha: float, sequences: int = 1
) -> Intervals:
    """The intersection of independent confidence sequences, and of the exits so far."""
    lower, upper = np.full(mean.shape, -np.inf), np.full(mean.shape, np.inf)
    for sequence in range(sequences):
        drawn = mean + np.sqrt(variance) * normal(mix(mix(keys, sequence), np.arange(len(mean))[:, None]))
        found = likelihood_ratio_set(mean, variance, noise, drawn, alpha)
        lower, upper = np.maximum(lower, found.lower), np.minimum(upper, found.upper)
    return Intervals(lower, upper).intersected()


def bayesian_intervals(mean: np.ndarray, sd: np.ndarray, alpha: float) -> Intervals:
    """The central interval of the posterior predictive, whose standard deviation is `sd`."""
    half = NormalDist().inv_cdf(1 - alpha / 2) * sd
    return Intervals(mean - half, mean + half)


def nested_threshold(mean: np.ndarray, sd: np.ndarray, targets: np.ndarray, alpha: float) -> float:
    """The conformal threshold on calibration samples' worst standardised residual over all exits."""
    require_enough(len(targets), alpha)
    return conformal_threshold((np.abs(targets - mean) / sd).max(axis=0), alpha)
