"""What prediction sets share: passes over the calibration samples, and the split-conformal threshold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from layerlens.analysis.parallel import TILE_VALUES, spans, thread_map
from layerlens.errors import LayerlensError, NotApplicable

SAMPLE_MIN, SAMPLE_VALUES = 2000, 1 << 25

# From a block's logits (layers, samples, classes) and its samples' keys, to a mask of the logits' shape.
Members = Callable[[np.ndarray, np.ndarray], np.ndarray]


# From a block's logits, labels and keys, to an array whose axis 1 is the samples.
OfBlock = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class CalibrationPasses:
    """The labelled calibration samples. `each` is one pass over their logits, which gives each block's result."""

    each: Callable[[OfBlock], Iterator[np.ndarray]]
    labels: np.ndarray
    keys: np.ndarray
    layers: int
    classes: int
    # What one method has fitted that another can use.
    fitted: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    def gather(self, function: OfBlock) -> np.ndarray:
        return np.concatenate(list(self.each(function)), axis=1)

    def logits(self) -> np.ndarray:
        """Filled block by block, since gathering would hold them twice."""
        logits, start = np.empty((self.layers, len(self.keys), self.classes), np.float32), 0
        for part in self.each(lambda z, *_: z):
            logits[:, start : start + part.shape[1]] = part
            start += part.shape[1]
        return logits

    def first(self, count: int) -> "CalibrationPasses":
        """A seeded `count` of the samples: those with the lowest keys."""
        if count >= len(self.keys):
            return self
        cutoff = np.partition(self.keys, count)[count]

        def each(function: OfBlock) -> Iterator[np.ndarray]:
            return self.each(lambda z, labels, keys: function(z[:, (kept := keys < cutoff)], labels[kept], keys[kept]))

        return replace(self, each=each, labels=self.labels[self.keys < cutoff], keys=self.keys[self.keys < cutoff])

    @cached_property
    def sample(self) -> "CalibrationPasses":
        """For searches that take many passes: all the samples, or a few thousand if they are wide. Held in memory
        if that is small."""
        width = self.layers * self.classes
        few = self.first(max(SAMPLE_MIN, SAMPLE_VALUES // width))
        if len(few.keys) * width > SAMPLE_VALUES:
            return few
        logits, blocks = few.logits(), spans(len(few.keys), 4 * TILE_VALUES // self.classes)

        def each(function: OfBlock) -> Iterator[np.ndarray]:
            return thread_map(lambda rows: function(logits[:, rows], few.labels[rows], few.keys[rows]), blocks)

        return replace(few, each=each)


@dataclass(frozen=True)
class SetRule:
    """With `intersect`, the sets are those of `members`, each cut down to what all the earlier ones hold.

    With a `limit`, or one per class, `members` gives scores, which rules may share. A class is in up to its limit.
    """

    members: Members
    settings: dict[str, Any]
    intersect: bool = False
    limit: np.ndarray | None = None

    def mask(self, members: np.ndarray) -> np.ndarray:
        return members if self.limit is None else members <= self.limit

    def sets(self, logits: np.ndarray, keys: np.ndarray) -> np.ndarray:
        mask = self.mask(self.members(logits, keys))
        return running_intersection(mask) if self.intersect else mask


def at_label(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """From (..., samples, classes) to (..., samples)."""
    return values[..., np.arange(len(labels)), labels]


def conformal_threshold(scores: Sequence[float] | np.ndarray, alpha: float) -> float:
    """The ceil((n + 1)(1 - alpha))-th smallest score, or infinity if there are too few.

    >>> conformal_threshold(range(1, 20), 0.1), conformal_threshold(range(8), 0.1)
    (18.0, inf)
    """
    rank = conformal_rank(len(scores), alpha)
    return float(np.partition(np.asarray(scores), rank - 1)[rank - 1]) if rank <= len(scores) else np.inf


def conformal_rank(count: int, alpha: float) -> int:
    require_level(alpha)
    # From the decimal text, since 10 * (1 - 0.7) is 3.0000000000000004 in floating point.
    return ceil((count + 1) * (1 - Fraction(str(alpha))))


def require_level(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise LayerlensError(f"alpha must lie between 0 and 1, as 0.05 does for 95% coverage, but it is {alpha}.")


def fewest_samples(alpha: float) -> int:
    """How many calibration samples a finite threshold needs."""
    require_level(alpha)
    return ceil(1 / Fraction(str(alpha))) - 1


def require_enough(count: int, alpha: float) -> None:
    if count < (needed := fewest_samples(alpha)):
        raise NotApplicable(f"coverage {1 - alpha:g} needs {needed:,} labelled `cal` samples, and there are {count:,}")


def running_intersection(mask: np.ndarray) -> np.ndarray:
    result = mask.copy()
    for layer in range(1, len(result)):
        result[layer] &= result[layer - 1]
    return result
