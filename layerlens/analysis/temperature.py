"""Temperature scaling: a safeguarded search for the root of the NLL's slope, which rises with 1/T."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerlens.analysis.inputs import BrokenLogits, as_labels, as_logits
from layerlens.analysis.parallel import map_tiles, thread_map
from layerlens.analysis.rows import MASKED, at_columns, gaps_to_top, row_dot, row_sum
from layerlens.errors import NotApplicable

# Reads one block: logits of shape (layers, samples, classes), and the samples' labels.
ReadBlock = Callable[[], tuple[np.ndarray, np.ndarray]]

BOUND = 1e3
# A step is the last if it is this short, and the methods of order 3 and 4 agree on it this well, relative to 1/T.
LAST_STEP, AGREEMENT = 0.15, 1e-4
SUBSAMPLE_BLOCKS, SUBSAMPLE_ROWS = 16, 1024
MOMENTS = 4


@dataclass(frozen=True)
class TemperatureFit:
    """`at_bound` says that the NLL was still falling at 0.001 or 1,000, so it has no minimum between.

    Call it on logits to divide them by the temperature.
    """

    temperature: float
    at_bound: bool

    def __call__(self, logits: Any) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.multiply(as_logits(logits), 1 / self.temperature, dtype=np.float32)


def fit_temperature(logits: Any, labels: Any) -> TemperatureFit:
    """The temperature of least NLL, for logits (samples, classes) and labels (samples,).

    >>> round(fit_temperature([[10, 0]] * 4, [0, 0, 0, 1]).temperature, 3)
    9.102
    """
    logits = as_logits(logits)
    labels = as_labels(labels, *logits.shape)
    try:
        return fit_temperatures([lambda: (logits[None], labels)], 1, len(labels))[0]
    except BrokenLogits:
        raise BrokenLogits(int(np.argmin(np.isfinite(logits.max(axis=1))))) from None


def fit_temperatures(blocks: Sequence[ReadBlock], layers: int, samples: int) -> list[TemperatureFit]:
    """One temperature per layer. All layers share each pass over the blocks, and one pass is usually enough."""
    start = [1.0] * layers
    if samples > 3 * SUBSAMPLE_ROWS:
        sample = _subsample(blocks)
        with suppress(NotApplicable):
            start = [1.0 if fit.at_bound else 1 / fit.temperature for fit in _search([lambda: sample], start, 100)]
    return _search(blocks, start, 1)


def _subsample(blocks: Sequence[ReadBlock]) -> tuple[np.ndarray, np.ndarray]:
    spread = np.linspace(0, len(blocks) - 1, min(len(blocks), SUBSAMPLE_BLOCKS)).astype(int)

    def thin(block: int) -> tuple[np.ndarray, np.ndarray]:
        logits, labels = blocks[block]()
        step = max(1, len(labels) * len(spread) // SUBSAMPLE_ROWS)
        return logits[:, ::step].copy(), labels[::step]

    logits, labels = zip(*_over_blocks(thin, spread.tolist()), strict=True)
    return np.concatenate(logits, axis=1), np.concatenate(labels)


def _over_blocks(function: Callable[[Any], Any], blocks: Sequence[Any]) -> list[Any]:
    """A single block leaves the threads to its tiles."""
    return list(thread_map(function, blocks, 1 if len(blocks) == 1 else None))


def _search(blocks: Sequence[ReadBlock], start: list[float], laxity: float) -> list[TemperatureFit]:
    searches = [_Search(inverse, laxity * AGREEMENT) for inverse in start]
    while unfinished := {layer: search for layer, search in enumerate(searches) if search.fit is None}:

        def measure(read: ReadBlock) -> np.ndarray:
            logits, labels = read()
            inverses = np.array([search.inverse for search in unfinished.values()], np.float32)
            return _sums(logits if len(unfinished) == len(logits) else logits[list(unfinished)], labels, inverses)

        for search, sums in zip(unfinished.values(), np.sum(_over_blocks(measure, blocks), axis=0), strict=True):
            search.step(*sums.tolist())
    return [search.fit for search in searches if search.fit]


def _sums(logits: np.ndarray, labels: np.ndarray, inverses: np.ndarray) -> np.ndarray:
    """Per layer, over its usable rows: their count, the label's gap to the top, and four derivatives of the NLL."""
    # All layers at once, since the blocks of a deep trace hold few samples.
    layers, samples, classes = logits.shape
    logits, labels, inverses = logits.reshape(-1, classes), np.tile(labels, layers), inverses.repeat(samples)
    sums = np.empty((MOMENTS + 2, len(logits)), np.float32)

    def of_tile(tile: slice) -> None:
        gaps = gaps_to_top(logits, tile)
        with np.errstate(over="ignore"):
            weights = gaps * inverses[tile, None]
        sums[0, tile], sums[1, tile] = (
            at_columns(gaps, np.maximum(labels[tile], 0)),
            row_sum(np.exp(weights, out=weights)),
        )
        for power in range(1, MOMENTS + 1):
            sums[1 + power, tile] = row_dot(weights if power == 1 else np.multiply(weights, gaps, out=weights), gaps)

    map_tiles(of_tile, *logits.shape)
    # A masked label has infinite NLL at every temperature, so it cannot inform the fit.
    usable = (labels >= 0) & (sums[0] > MASKED)
    sums = sums.astype(float)
    sums[:, ~usable] = 0
    label_gap, (first, second, third, fourth) = sums[0], sums[2:] / np.maximum(sums[1], 1)
    # Past the slope, the derivatives are the cumulants of the gap under the softmax.
    square = first * first
    variance = second - square
    skew = third - first * (3 * variance + square)
    kurtosis = fourth - 4 * first * skew - 3 * variance * variance - square * (6 * variance + square)
    terms = (usable, label_gap, first - label_gap, variance, skew, kurtosis)
    return np.transpose([term.reshape(layers, samples).sum(axis=1) for term in terms])


class _Search:
    """The state of one layer's search for 1/T, inside a bracket that only narrows."""

    def __init__(self, inverse: float, agreement: float) -> None:
        self.inverse, self.agreement, self.low, self.high = inverse, agreement, 0.0, np.inf
        self.fit: TemperatureFit | None = None

    def step(self, count: float, label_gap: float, slope: float, *higher: float) -> None:
        if not count:
            raise NotApplicable("a temperature needs at least one labelled calibration sample")
        if label_gap == 0 or (slope < 0 and self.inverse >= BOUND):
            self.fit = TemperatureFit(1 / BOUND, at_bound=True)
        elif slope > 0 and self.inverse <= 1 / BOUND:
            self.fit = TemperatureFit(BOUND, at_bound=True)
        else:
            self._move(slope, *higher)

    def _move(self, slope: float, second: float, third: float, fourth: float) -> None:
        self.low, self.high = (self.low, self.inverse) if slope > 0 else (self.inverse, self.high)
        second = max(second, 1e-100)
        newton = step = -slope / second
        bend, twist, is_last = newton * third / (2 * second), newton**2 * fourth / (6 * second), False
        # Near the root, Householder's method raises the error to the fourth power, and Halley's to the third.
        if 1 + bend > 0.2 and 1 + 2 * bend + twist > 0.2:
            step, halley = newton * (1 + bend) / (1 + 2 * bend + twist), newton / (1 + bend)
            is_last = abs(step) < LAST_STEP * self.inverse and abs(step - halley) < self.agreement * self.inverse
        if is_last or self.high < self.low * (1 + 1e-6):
            self.fit = TemperatureFit(1 / min(max(self.inverse + step, self.low), self.high), at_bound=False)
            return
        proposal = min(max(self.inverse + step, self.inverse / 8, 1 / BOUND), self.inverse * 8, BOUND)
        self.inverse = proposal if self.low < proposal < self.high else (self.low * self.high) ** 0.5
