"""Split-conformal prediction sets: RAPS at each exit, and nested sets that hold at all exits at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from layerlens.analysis.parallel import TILE_VALUES, spans, thread_map
from layerlens.analysis.rows import at_least, count_true, row_sum
from layerlens.analysis.seeding import mix, uniform
from layerlens.analysis.softmax import log_softmax, softmax
from layerlens.analysis.temperature import fit_temperature
from layerlens.errors import LayerlensError, NotApplicable

RAPS_PENALTY, RAPS_FREE_RANKS = 0.01, 5
# The weight of the earlier exits in a nested score, and how much sooner an early exit lets a class go.
NESTED_MEMORY, NESTED_URGENCY = 0.2, 0.75
SHAPING_SHARE, SHAPING_MIN, SHAPING_MAX, SHAPING_VALUES = 0.2, 50, 1000, 1 << 24
SAMPLE_MIN, SAMPLE_VALUES = 2000, 1 << 25

# From a block's logits (layers, samples, classes) and its samples' keys, to a mask of the logits' shape.
Members = Callable[[np.ndarray, np.ndarray], np.ndarray]


# From a block's logits, labels and keys, to an array whose axis 1 is the samples.
OfBlock = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class CalibrationPasses:
    """The labelled calibration samples. `gather` is one pass over their logits, which joins each block's result."""

    gather: Callable[[OfBlock], np.ndarray]
    labels: np.ndarray
    keys: np.ndarray
    layers: int
    classes: int

    def first(self, count: int) -> "CalibrationPasses":
        """A seeded `count` of the samples: those with the lowest keys."""
        if count >= len(self.keys):
            return self
        cutoff = np.partition(self.keys, count)[count]

        def gather(function: OfBlock) -> np.ndarray:
            return self.gather(
                lambda z, labels, keys: function(z[:, (kept := keys < cutoff)], labels[kept], keys[kept])
            )

        return replace(self, gather=gather, labels=self.labels[self.keys < cutoff], keys=self.keys[self.keys < cutoff])

    @cached_property
    def sample(self) -> "CalibrationPasses":
        """For searches that take many passes: all the samples, or a few thousand if they are wide. Held in memory
        if that is small."""
        width = self.layers * self.classes
        few = self.first(max(SAMPLE_MIN, SAMPLE_VALUES // width))
        if len(few.keys) * width > SAMPLE_VALUES:
            return few
        logits, blocks = few.gather(lambda z, *_: z), spans(len(few.keys), 4 * TILE_VALUES // self.classes)

        def gather(function: OfBlock) -> np.ndarray:
            parts = thread_map(lambda rows: function(logits[:, rows], few.labels[rows], few.keys[rows]), blocks)
            return np.concatenate(list(parts), axis=1)

        return replace(few, gather=gather)


@dataclass(frozen=True)
class SetRule:
    """With `intersect`, the sets are those of `members`, each cut down to what all the earlier ones hold."""

    members: Members
    settings: dict[str, Any]
    intersect: bool = False

    def sets(self, logits: np.ndarray, keys: np.ndarray) -> np.ndarray:
        mask = self.members(logits, keys)
        return running_intersection(mask) if self.intersect else mask


def at_label(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """From (..., samples, classes) to (..., samples)."""
    return values[..., np.arange(len(labels)), labels]


def conformal_threshold(scores: Sequence[float] | np.ndarray, alpha: float) -> float:
    """The ceil((n + 1)(1 - alpha))-th smallest score, or infinity if there are too few.

    >>> conformal_threshold(range(1, 20), 0.1), conformal_threshold(range(8), 0.1)
    (18.0, inf)
    """
    rank = _rank(len(scores), alpha)
    return float(np.partition(np.asarray(scores), rank - 1)[rank - 1]) if rank <= len(scores) else np.inf


def _rank(count: int, alpha: float) -> int:
    require_level(alpha)
    # From the decimal text, since 10 * (1 - 0.7) is 3.0000000000000004 in floating point.
    return ceil((count + 1) * (1 - Fraction(str(alpha))))


def require_level(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise LayerlensError(f"alpha must lie between 0 and 1, as 0.05 does for 95% coverage, but it is {alpha}.")


def require_enough(count: int, alpha: float) -> None:
    if _rank(count, alpha) > count:
        needed = ceil(1 / Fraction(str(alpha))) - 1
        raise NotApplicable(f"coverage {1 - alpha:g} needs {needed:,} labelled `cal` samples, and there are {count:,}")


def _raps_score(mass_through: np.ndarray, own: np.ndarray, above: np.ndarray, draw: np.ndarray) -> np.ndarray:
    """For a class of probability `own` with `above` classes before it, which hold `mass_through` along with it."""
    return (
        mass_through
        - draw * own
        + np.float32(RAPS_PENALTY) * np.maximum(above + 1 - RAPS_FREE_RANKS, 0, dtype=np.float32)
    )


def _least_in_raps(probabilities: np.ndarray, threshold: float, draw: np.ndarray) -> np.ndarray:
    """The lowest probability in each row's set, or infinity if it is empty."""
    ascending = np.array(probabilities, order="C")
    ascending.sort(axis=1)
    # The mass lies between 0 and 1, so the penalty alone settles the ranks outside this window.
    stop = min(int(threshold / RAPS_PENALTY) + RAPS_FREE_RANKS + 1, ascending.shape[1])
    start = min(max(0, int((threshold - 1) / RAPS_PENALTY) - 1), stop - 1)
    ranks, before = np.arange(start, stop), ascending.shape[1] - start
    window = np.ascontiguousarray(ascending[:, before - len(ranks) : before][:, ::-1])
    mass = window.cumsum(axis=1) + row_sum(ascending[:, before:])[:, None]
    size = start + count_true(_raps_score(mass, window, ranks, draw[:, None]) <= threshold)
    return np.where(size > 0, at_label(ascending, -size), np.inf)


def fit_raps(cal: CalibrationPasses, alpha: float) -> SetRule:
    """Equally probable classes share the first one's place, so they are in or out together."""
    require_enough(len(cal.labels), alpha)

    def label_score(logits: np.ndarray, labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
        probabilities = softmax(logits)
        own = at_label(probabilities, labels)
        before = probabilities > own[:, None]
        return _raps_score(
            row_sum(np.multiply(probabilities, before, out=probabilities)) + own, own, count_true(before), uniform(keys)
        )

    scores = cal.gather(lambda z, y, keys: np.array([label_score(z[at], y, mix(keys, at)) for at in range(len(z))]))
    thresholds = [conformal_threshold(layer, alpha) for layer in scores]

    def members(logits: np.ndarray, keys: np.ndarray) -> np.ndarray:
        mask = np.empty(logits.shape, bool)
        for layer, threshold in enumerate(thresholds):
            probabilities = softmax(logits[layer])
            least = _least_in_raps(probabilities, threshold, uniform(mix(keys, layer)))
            np.greater_equal(probabilities, least[:, None], out=mask[layer])
        return mask

    return SetRule(members, {"thresholds": thresholds})


def _nested_scores(logits: np.ndarray, temperatures: np.ndarray) -> Iterator[np.ndarray]:
    """Exit by exit, each class's score: how unlikely a blend of the exits so far finds it, weighed by the exits left.

    Dropping a class early shortens every later set too, so it is worth more risk.
    """
    blend = None
    for layer, temperature in enumerate(temperatures):
        scaled = logits[layer] * np.float32((1 - NESTED_MEMORY if layer else 1) / temperature)
        if blend is not None:
            scaled += np.multiply(blend, np.float32(NESTED_MEMORY), out=blend)
        # Floored, so that one exit's masked class does not stay infinitely unlikely and leave no class at all.
        blend = at_least(blend := log_softmax(scaled), -1e4, out=blend)
        yield np.subtract(np.float32(NESTED_URGENCY * np.log(len(logits) - layer)), blend, out=scaled)


def fit_nested(cal: CalibrationPasses, alpha: float) -> SetRule:
    """A seeded part of the samples fits temperatures for the score, and only the others set the threshold."""
    require_enough(len(cal.labels), alpha)
    count = min(int(len(cal.labels) * SHAPING_SHARE), SHAPING_MAX, SHAPING_VALUES // (cal.layers * cal.classes))
    temperatures, shapes = np.ones(cal.layers), np.zeros(len(cal.keys), bool)
    if count >= SHAPING_MIN and _rank(len(cal.labels) - count, alpha) <= len(cal.labels) - count:
        shaping = cal.sample.first(count)
        fits = list(thread_map(lambda layer: fit_temperature(layer, shaping.labels), shaping.gather(lambda z, *_: z)))
        temperatures = np.array([1.0 if fit.at_bound else fit.temperature for fit in fits])
        shapes = cal.keys <= shaping.keys.max()

    def worst_score(logits: np.ndarray, labels: np.ndarray, _: np.ndarray) -> np.ndarray:
        return np.max([at_label(scores, labels) for scores in _nested_scores(logits, temperatures)], 0, keepdims=True)

    threshold = conformal_threshold(cal.gather(worst_score)[0, ~shapes], alpha)

    def members(logits: np.ndarray, _: np.ndarray) -> np.ndarray:
        return running_intersection(np.array([scores <= threshold for scores in _nested_scores(logits, temperatures)]))

    return SetRule(members, {"threshold": threshold, "temperatures": temperatures.tolist()})


def running_intersection(mask: np.ndarray) -> np.ndarray:
    result = mask.copy()
    for layer in range(1, len(result)):
        result[layer] &= result[layer - 1]
    return result
