"""Temperature scaling: a safeguarded Newton search on the NLL, which is convex in 1/T."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from layerlens.analysis.inputs import BrokenLogits, as_labels, as_logits
from layerlens.analysis.parallel import TILE_VALUES, map_tiles, spans, thread_map
from layerlens.analysis.softmax import MASKED, gaps_to_top, row_dot, row_sum
from layerlens.errors import NotApplicable

# Reads one block: logits of shape (layers, samples, classes), and the samples' labels.
ReadBlock = Callable[[], tuple[np.ndarray, np.ndarray]]

BOUND = 1e3
# Newton's method squares the error, so the step after one this small would be near 1e-6.
LAST_STEP = 2e-3
SUBSAMPLE_BLOCKS = 8
SUBSAMPLE_ROWS = 1024


@dataclass(frozen=True)
class TemperatureFit:
    """`at_bound` says that the NLL was still falling at 0.001 or 1,000, so it has no minimum between."""

    temperature: float
    at_bound: bool


def fit_temperature(logits: Any, labels: Any) -> TemperatureFit:
    """The temperature of least NLL, for logits (samples, classes) and labels (samples,).

    >>> round(fit_temperature([[10, 0]] * 4, [0, 0, 0, 1]).temperature, 3)
    9.102
    """
    logits = as_logits(logits)
    labels = as_labels(labels, *logits.shape)

    def read(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        return logits[None, rows], labels[rows]

    blocks = [partial(read, rows) for rows in spans(len(logits), 4 * TILE_VALUES // logits.shape[1])]
    try:
        return fit_temperatures(blocks, layers=1)[0]
    except BrokenLogits:
        raise BrokenLogits(int(np.argmin(np.isfinite(logits.max(axis=1))))) from None


def fit_temperatures(blocks: Sequence[ReadBlock], layers: int) -> list[TemperatureFit]:
    """One temperature per layer. All layers share each pass over the blocks."""
    start = [1.0] * layers
    if len(blocks) > SUBSAMPLE_BLOCKS:
        sample = _subsample(blocks)
        if (sample[1] >= 0).any():
            rough = _search([lambda: sample], start)
            start = [1.0 if fit.at_bound else 1 / fit.temperature for fit in rough]
    return _search(blocks, start)


def _subsample(blocks: Sequence[ReadBlock]) -> tuple[np.ndarray, np.ndarray]:
    def thin(block: int) -> tuple[np.ndarray, np.ndarray]:
        logits, labels = blocks[block]()
        step = max(1, len(labels) * SUBSAMPLE_BLOCKS // SUBSAMPLE_ROWS)
        return logits[:, ::step].copy(), labels[::step]

    spread = np.linspace(0, len(blocks) - 1, SUBSAMPLE_BLOCKS).astype(int)
    logits, labels = zip(*thread_map(thin, spread), strict=True)
    return np.concatenate(logits, axis=1), np.concatenate(labels)


def _search(blocks: Sequence[ReadBlock], start: list[float]) -> list[TemperatureFit]:
    searches = [_Search(inverse) for inverse in start]
    while unfinished := {layer: search for layer, search in enumerate(searches) if search.fit is None}:

        def measure(read: ReadBlock) -> np.ndarray:
            logits, labels = read()
            return np.array([_sums(logits[at], labels, search.inverse) for at, search in unfinished.items()])

        totals = np.sum(list(thread_map(measure, blocks)), axis=0)
        for search, sums in zip(unfinished.values(), totals, strict=True):
            search.step(*sums.tolist())
    return [search.fit for search in searches if search.fit]


def _sums(logits: np.ndarray, labels: np.ndarray, inverse: float) -> np.ndarray:
    """Over the usable rows: their count, the label's gap to the top, and the NLL's slope and curvature."""

    def of_tile(tile: slice) -> list[float]:
        _, gaps = gaps_to_top(logits, tile)
        label_gap = gaps[np.arange(len(gaps)), np.maximum(labels[tile], 0)].astype(np.float64)
        # A masked label has infinite NLL at every temperature, so it cannot inform the fit.
        usable = (labels[tile] >= 0) & (label_gap > MASKED)
        np.maximum(gaps, MASKED, out=gaps)
        odds = gaps * np.float32(inverse)
        total = row_sum(np.exp(odds, out=odds)).astype(np.float64)
        odds *= gaps
        mean = row_sum(odds) / total
        variance = row_dot(odds, gaps) / total - mean**2
        return [usable.sum(), *(column[usable].sum() for column in (label_gap, mean - label_gap, variance))]

    return np.sum(map_tiles(of_tile, *logits.shape), axis=0)


class _Search:
    """The state of one layer's search for 1/T, inside a bracket that only narrows."""

    def __init__(self, inverse: float) -> None:
        self.inverse, self.low, self.high = inverse, 0.0, np.inf
        self.fit: TemperatureFit | None = None

    def step(self, count: float, label_gap: float, slope: float, curvature: float) -> None:
        if not count:
            raise NotApplicable("a temperature needs at least one labelled calibration sample")
        if label_gap == 0 or (slope < 0 and self.inverse >= BOUND):
            self.fit = TemperatureFit(1 / BOUND, at_bound=True)
        elif slope > 0 and self.inverse <= 1 / BOUND:
            self.fit = TemperatureFit(BOUND, at_bound=True)
        else:
            self._move(slope, curvature)

    def _move(self, slope: float, curvature: float) -> None:
        self.low, self.high = (self.low, self.inverse) if slope > 0 else (self.inverse, self.high)
        newton = self.inverse - slope / max(curvature, 1e-200)
        if abs(newton - self.inverse) < LAST_STEP * self.inverse or self.high < self.low * (1 + 1e-6):
            self.fit = TemperatureFit(1 / min(max(newton, self.low), self.high), at_bound=False)
            return
        proposal = min(max(newton, self.inverse / 8, 1 / BOUND), self.inverse * 8, BOUND)
        self.inverse = proposal if self.low < proposal < self.high else (self.low * self.high) ** 0.5
