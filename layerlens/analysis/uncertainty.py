"""Intervals on measured numbers. All are 95% intervals, and one bootstrap serves every table."""

from functools import cached_property, lru_cache

import numpy as np

from layerlens.analysis.seeding import sample_keys

Z_95 = 1.959963984540054
RESAMPLES = 1000
# More units than this are dealt into this many lots, so that the work does not grow with samples x resamples.
LOTS = 500

Interval = tuple[np.ndarray, np.ndarray]


def wilson_interval(share: np.ndarray, count: float | np.ndarray) -> Interval:
    """The 95% Wilson score interval for a share of `count` independent samples.

    >>> [round(float(end), 4) for end in wilson_interval(np.array(0.5), 100)]
    [0.4038, 0.5962]
    """
    prior = Z_95**2 / count
    centre, half = share + prior / 2, np.sqrt(prior * (share * (1 - share) + prior / 4))
    return np.clip((centre - half) / (1 + prior), 0, share), np.clip((centre + half) / (1 + prior), share, 1)


class Bootstrap:
    """Seeded resamples of whole units. Whatever is measured with one Bootstrap is measured on the same resamples.

    Lots of equally many units, dealt at random, are independent draws just as the units are. So it is lots that are
    resampled, and up to 500 units each is its own lot.

    Parameters
    ----------
    ids : array of shape (samples,)
        They decide the resamples, so the order of the rows does not.
    units : array of shape (samples,), optional
        Equal for samples that are one independent draw, such as one patient's. By default, each sample is one.
    seed : int
        Decides the resamples too.

    >>> low, high = Bootstrap(np.arange(400)).interval(np.arange(400) % 2)
    >>> round(float(low), 2), round(float(high), 2)
    (0.45, 0.55)
    """

    def __init__(self, ids: np.ndarray, units: np.ndarray | None = None, seed: int = 0) -> None:
        self.ids, self.seed = ids, seed
        order = np.argsort(sample_keys(ids, seed, "bootstrap"))
        self.unit = np.empty(len(ids), np.intp)
        if units is None:
            self.unit[order] = np.arange(len(ids))
        else:
            _, first, unit = np.unique(units[order], return_index=True, return_inverse=True)
            self.unit[order] = np.argsort(np.argsort(first))[unit]
        self.units = int(self.unit.max()) + 1
        self.lots = min(self.units, LOTS)
        self.lot = self.unit % self.lots
        self.lot_share = np.bincount(self.lot) / len(ids)

    @property
    def is_grouped(self) -> bool:
        return self.units < len(self.ids)

    @cached_property
    def ungrouped(self) -> "Bootstrap":
        """What this would be if every sample were independent."""
        return Bootstrap(self.ids, None, self.seed)

    def errors(self, values: np.ndarray, index: np.ndarray | int = 0, bins: int = 1) -> np.ndarray:
        """How far each resample moves the mean of `values` (samples,), as (bins, resamples). NaN with one unit.

        With the `index` of each sample's bin, that is the mean of `values` set to 0 outside the bin.
        """
        sums = np.bincount(index * self.lots + self.lot, values, bins * self.lots).reshape(bins, -1)
        sums -= sums.sum(axis=1, keepdims=True) * self.lot_share
        return (sums / len(values)).astype(np.float32) @ _extra_draws(self.lots, self.seed)

    def interval(self, values: np.ndarray) -> Interval:
        """For the mean over the last axis of `values`, or NaN where it is not finite.

        To compare two methods, pass the difference of their values for each sample.
        """
        rows = values.reshape(-1, values.shape[-1])
        ends = np.full((2, len(rows)), np.nan)
        for at, row in enumerate(rows):
            if np.isfinite(row).all():
                moved = percentiles(self.errors(row)[0], 2.5, 97.5)
                ends[:, at] = np.clip(row.mean(dtype=float) + moved, float(row.min()), float(row.max()))
        low, high = ends.reshape(2, *values.shape[:-1])
        return low, high


def percentiles(draws: np.ndarray, *percents: float) -> np.ndarray:
    """Of one row of simulated values. On 1,000 values, np.percentile spends most of its time on its options."""
    return np.sort(draws)[[round(percent / 100 * (len(draws) - 1)) for percent in percents]].astype(float)


@lru_cache(maxsize=8)
def _extra_draws(lots: int, seed: int) -> np.ndarray:
    """How many times more than once each lot is drawn, as (lots, resamples)."""
    if lots < 2:
        return np.full((lots, RESAMPLES), np.nan, np.float32)
    drawn = np.random.default_rng(seed).integers(lots, size=(lots, RESAMPLES)) * RESAMPLES + np.arange(RESAMPLES)
    counts = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
    # A plain bootstrap of few lots is too narrow. This widens it to Student's t, by that quantile's series.
    freedom, square = lots - 1, Z_95**2
    student = 1 + (square + 1) / (4 * freedom) + (5 * square**2 + 16 * square + 3) / (96 * freedom**2)
    return (counts - 1).astype(np.float32) * np.float32(student * np.sqrt(lots / freedom))
