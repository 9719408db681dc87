"""What values a network's tensors take on samples, channel by channel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerlens.engine import Feed, count_of, open_session
from layerlens.errors import LayerlensError
from layerlens.export.graphs import Network

# A wider input would have a covariance of more than 64 MB.
MOST_COVARYING = 4096
MULTIPLIED_TOGETHER, COVERED_TOGETHER = 2048, 8


@dataclass(frozen=True)
class Range:
    """`low` and `high` have a row per sample and a column per channel. `mean` has a value per channel.

    Only the input of a matrix product has a `covariance`: the mean products of its channels.
    """

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray | None

    @property
    def reach(self) -> np.ndarray:
        """Each channel's largest magnitude."""
        return np.maximum(-self.low, self.high).max(axis=0)

    def divided(self, divisors: np.ndarray) -> "Range":
        covariance = None if self.covariance is None else self.covariance / np.outer(divisors, divisors)
        return Range(self.low / divisors, self.high / divisors, self.mean / divisors, covariance)

    def grid(self) -> tuple[np.float32, np.uint8]:
        """The step and the zero of 256 levels. They cover a typical few samples: one rare value would coarsen all."""
        starts = np.arange(0, len(self.low), COVERED_TOGETHER)
        low = min(np.minimum.reduceat(self.low.min(axis=1), starts).mean(), 0)
        high = max(np.maximum.reduceat(self.high.max(axis=1), starts).mean(), 0)
        step = np.float32((high - low) / 255 or 1)
        return step, np.uint8(round(-low / step))


class _Tally:
    """Of the values that one tensor takes, sample by sample."""

    def __init__(self) -> None:
        self.lows: list[np.ndarray] = []
        self.highs: list[np.ndarray] = []
        self.count, self.total = 0, np.zeros(1)
        self.waiting: list[np.ndarray] = []
        self.products: np.ndarray | None = None

    def add(self, values: np.ndarray, channel_axis: int) -> None:
        others = tuple(np.delete(np.arange(values.ndim), channel_axis))
        self.lows.append(values.min(axis=others))
        self.highs.append(values.max(axis=others))
        if not np.isfinite(self.lows[-1] + self.highs[-1]).all():
            raise LayerlensError("The model gives NaN or infinity inside, so it cannot be quantised. Drop --int8.")
        self.count += values.size // values.shape[channel_axis]
        self.total = self.total + values.sum(axis=others)
        if channel_axis == -1 and values.shape[-1] <= MOST_COVARYING:
            self.waiting.append(values.reshape(-1, values.shape[-1]))
            if sum(map(len, self.waiting)) >= MULTIPLIED_TOGETHER:
                self._multiply()

    def _multiply(self) -> None:
        if self.waiting:
            rows, self.waiting = np.concatenate(self.waiting), []
            self.products = rows.T @ rows if self.products is None else self.products + rows.T @ rows

    def range(self) -> Range:
        self._multiply()
        mean = (self.total / self.count).astype(np.float32)
        covariance = None if self.products is None else self.products / self.count
        return Range(np.array(self.lows), np.array(self.highs), mean, covariance)


def measure_ranges(network: Network, channel_axes: Mapping[str, int], feeds: Sequence[Feed]) -> dict[str, Range]:
    """Of the tensors in `channel_axes`. That is 1 for a map, and -1 for the input of a matrix product."""
    made = [name for name in channel_axes if name not in network.input_names]
    shown = replace(network, logits=dict(enumerate(made))).with_exits(range(len(made)))
    session, tallies = open_session(shown.serialised()) if made else None, {name: _Tally() for name in channel_axes}
    # One at a time, since every tensor is kept until the pass ends.
    for sample in (sample for feed in feeds for sample in _singly(feed)):
        tensors = sample | dict(zip(made, session.run(None, sample) if session else (), strict=True))
        for name, tally in tallies.items():
            tally.add(tensors[name], channel_axes[name])
    return {name: tally.range() for name, tally in tallies.items()}


def _singly(feed: Feed) -> list[Feed]:
    return [{name: values[[row]] for name, values in feed.items()} for row in range(count_of(feed))]
