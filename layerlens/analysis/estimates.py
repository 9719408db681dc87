"""Shares and means within parts of the samples, with 95% intervals that allow for dependent samples."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layerlens.analysis.uncertainty import Z_95, wilson_interval


class Estimate(NamedTuple):
    """Arrays of shape (..., parts). They are NaN for a part with no samples."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def within(self, least: float, most: float) -> "Estimate":
        """With the interval cut to what is possible."""
        return Estimate(self.value, self.low.clip(least, most), self.high.clip(least, most))

    def columns(self, name: str) -> dict[str, np.ndarray]:
        """As the columns of a table, part by part."""
        return {name + suffix: values.T.ravel() for suffix, values in zip(("", "_low", "_high"), self, strict=True)}


@dataclass(frozen=True)
class Parts:
    """Each sample's part, from 0 to `count` - 1. Samples with equal `units` are one independent draw.

    Values have shape (..., samples).
    """

    part: np.ndarray
    count: int
    units: np.ndarray | None = None

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.part, minlength=self.count)

    def among(self, kept: np.ndarray) -> "Parts":
        """The same parts, of only the samples in a mask."""
        return Parts(self.part[kept], self.count, None if self.units is None else self.units[kept])

    def divided(self, by: np.ndarray, ways: int) -> "Parts":
        """Each part divided further, by a number per sample from 0 to `ways` - 1."""
        return Parts(self.part * ways + by, self.count * ways, self.units)

    def totals(self, values: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return values.sum(axis=-1, dtype=float)[..., None]
        rows = values.reshape(int(np.prod(values.shape[:-1])), len(self.part))
        totals = [np.bincount(self.part, row, self.count) for row in rows]
        return np.reshape(totals, (*values.shape[:-1], self.count))

    def means(self, values: np.ndarray) -> np.ndarray:
        return self.totals(values) / self._divisors

    def share(self, holds: np.ndarray, among: np.ndarray | None = None) -> Estimate:
        """The share of each part for which `holds` is true, of the samples in the mask `among`.

        The interval is Wilson's. For dependent samples it takes Korn and Graubard's effective sample size.

        >>> Parts(np.array([0, 0, 1, 1]), 2).share(np.array([True, False, True, True])).value.tolist()
        [0.5, 1.0]
        """
        if among is not None and not among.all():
            return self.among(among).share(holds[..., among])
        share, worth = self.means(holds), self._divisors
        if self._draws is not None:
            # No fewer than if the samples of a draw were all alike, and no more than if they were independent.
            least = worth**2 / self._draws.parts.totals(self._draws.samples.sizes**2.0)
            with np.errstate(invalid="ignore", divide="ignore"):
                measured = share * (1 - share) * (Z_95 / self._margin(holds, share)) ** 2
            worth = np.where(np.isfinite(measured), measured, least).clip(least, worth)
        low, high = wilson_interval(share, worth)
        return Estimate(share, low.clip(0, share), high.clip(share, 1))

    def mean(self, values: np.ndarray, among: np.ndarray | None = None) -> Estimate:
        """The mean of each part, with Student's interval. That is NaN for a single draw."""
        if among is not None and not among.all():
            return self.among(among).mean(values[..., among])
        mean = self.means(values)
        margin = self._margin(values, mean)
        return Estimate(mean, mean - margin, mean + margin)

    def ratio(self, values: np.ndarray, weights: np.ndarray) -> Estimate:
        """As `mean`, with a weight for each sample."""
        mean_weight = self.means(weights)
        mean = self.means(values * weights) / mean_weight
        margin = self._margin((values - mean[..., self.part]) * weights, 0 * mean) / mean_weight
        return Estimate(mean, mean - margin, mean + margin)

    def change(self, before: np.ndarray, after: np.ndarray, among: np.ndarray | None = None) -> Estimate:
        """The change in a share, on the same samples. Unlike Student's, its interval is not empty if none changed.

        It combines the intervals of the shares gained and lost, by Zou and Donner's method.
        """
        gained, lost = self.share(after & ~before, among), self.share(before & ~after, among)
        odds = [each.value / np.maximum(1 - each.value, 1e-12) for each in (gained, lost)]
        correlation = -np.sqrt(odds[0] * odds[1])

        def margin(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            return np.sqrt(one**2 + other**2 - 2 * correlation * one * other)

        change = gained.value - lost.value
        low = change - margin(gained.value - gained.low, lost.high - lost.value)
        return Estimate(change, low, change + margin(gained.high - gained.value, lost.value - lost.low))

    @cached_property
    def _divisors(self) -> np.ndarray:
        return np.where(self.sizes > 0, self.sizes, np.nan)

    @cached_property
    def _draws(self) -> "_Draws | None":
        """None if the samples of each part are independent."""
        if self.units is None:
            return None
        keys, draw = np.unique(self.units.astype(np.int64) * self.count + self.part, return_inverse=True)
        is_independent = len(keys) == len(draw)
        return None if is_independent else _Draws(Parts(draw, len(keys)), Parts(keys % self.count, self.count))

    def _margin(self, values: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Half the width of Student's interval, from how the totals of the independent draws vary."""
        # Imported here, so that commands which need no such interval start sooner.
        from scipy.special import stdtrit

        if self._draws is None:
            parts, residuals = self, values - mean[..., self.part]
        else:
            samples, parts = self._draws
            residuals = samples.totals(values) - mean[..., parts.part] * samples.sizes
        freedom = np.where(parts.sizes > 1, parts.sizes - 1, np.nan)
        return stdtrit(freedom, 0.975) * np.sqrt(parts.totals(residuals**2) * parts.sizes / freedom) / self._divisors


class _Draws(NamedTuple):
    """The samples by draw, and the draws by part."""

    samples: Parts
    parts: Parts
