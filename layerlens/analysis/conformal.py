"""Split-conformal prediction sets: RAPS at each exit, and nested sets that hold at all exits at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from typing import Any

import numpy as np

from layerlens.analysis.seeding import mix, uniform
from layerlens.analysis.softmax import log_softmax
from layerlens.analysis.temperature import fit_temperature
from layerlens.errors import LayerlensError, NotApplicable

RAPS_PENALTY, RAPS_FREE_RANKS = 0.01, 5
# The weight of the earlier exits in a nested score, and how much sooner an early exit lets a class go.
NESTED_MEMORY, NESTED_URGENCY = 0.2, 0.75
SHAPING_SHARE, SHAPING_MIN, SHAPING_MAX, SHAPING_VALUES = 0.2, 50, 1000, 1 << 24

# From a block's logits (layers, samples, classes) and its samples' keys, to a mask of the logits' shape.
Members = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class CalibrationPasses:
    """The labelled calibration samples. `gather(f)` joins f(logits, labels, keys) of each block on axis 1."""

    gather: Callable[[Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]], np.ndarray]
    labels: np.ndarray
    keys: np.ndarray
    layers: int
    classes: int


@dataclass(frozen=True)
class SetRule:
    members: Members
    settings: dict[str, Any]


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


def _raps_scores(logits: np.ndarray, keys: np.ndarray, layer: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One layer's probabilities, the same in descending order, and the score at each place of that order."""
    probabilities = np.exp(log_softmax(logits))
    ordered = np.sort(probabilities, axis=1)[:, ::-1]
    penalty = RAPS_PENALTY * np.maximum(np.arange(1, logits.shape[1] + 1, dtype=np.float32) - RAPS_FREE_RANKS, 0)
    return (probabilities, ordered, ordered.cumsum(axis=1) - uniform(mix(keys, layer))[:, None] * ordered + penalty)


def fit_raps(cal: CalibrationPasses, alpha: float) -> SetRule:
    """Equally probable classes share the first one's place, so they are in or out together."""
    require_enough(len(cal.labels), alpha)

    def label_score(logits: np.ndarray, labels: np.ndarray, keys: np.ndarray, layer: int) -> np.ndarray:
        probabilities, _, scores = _raps_scores(logits, keys, layer)
        return at_label(scores, (probabilities > at_label(probabilities, labels)[:, None]).sum(axis=1))

    scores = cal.gather(lambda z, y, keys: np.array([label_score(z[at], y, keys, at) for at in range(len(z))]))
    thresholds = [conformal_threshold(layer, alpha) for layer in scores]

    def members(logits: np.ndarray, keys: np.ndarray) -> np.ndarray:
        mask = np.empty(logits.shape, bool)
        for layer, threshold in enumerate(thresholds):
            probabilities, ordered, scores = _raps_scores(logits[layer], keys, layer)
            size = (scores <= threshold).sum(axis=1)
            mask[layer] = probabilities >= np.where(size > 0, at_label(ordered, size - 1), np.inf)[:, None]
        return mask

    return SetRule(members, {"thresholds": thresholds})


def _nested_scores(logits: np.ndarray, temperatures: np.ndarray) -> np.ndarray:
    """Each class's worst score so far: how unlikely a blend of the exits finds it, weighed by the exits left.

    Dropping a class early shortens every later set too, so it is worth more risk.
    """
    scores, blend = np.empty(logits.shape, np.float32), np.zeros(logits.shape[1:], np.float32)
    for layer, out in enumerate(scores):
        weight = 1 - NESTED_MEMORY if layer else 1
        # Floored, so that one exit's masked class does not stay infinitely unlikely and leave no class at all.
        blend = np.maximum(log_softmax(logits[layer] * np.float32(weight / temperatures[layer]) + blend), -1e4)
        np.subtract(np.float32(NESTED_URGENCY * np.log(len(logits) - layer)), blend, out=out)
        if layer:
            np.maximum(out, scores[layer - 1], out=out)
        blend *= np.float32(NESTED_MEMORY)
    return scores


def fit_nested(cal: CalibrationPasses, alpha: float) -> SetRule:
    """A seeded part of the samples fits temperatures for the score, and only the others set the threshold."""
    require_enough(len(cal.labels), alpha)
    count = min(int(len(cal.labels) * SHAPING_SHARE), SHAPING_MAX, SHAPING_VALUES // (cal.layers * cal.classes))
    temperatures, cutoff = np.ones(cal.layers), np.uint64(0)
    if count >= SHAPING_MIN and _rank(len(cal.labels) - count, alpha) <= len(cal.labels) - count:
        cutoff = np.partition(cal.keys, count)[count]
        shaping = cal.gather(lambda logits, _, keys: logits[:, keys < cutoff])
        fits = [fit_temperature(layer, cal.labels[cal.keys < cutoff]) for layer in shaping]
        temperatures = np.array([1.0 if fit.at_bound else fit.temperature for fit in fits])
    scores = cal.gather(lambda logits, labels, _: at_label(_nested_scores(logits, temperatures)[-1:], labels))
    threshold = conformal_threshold(scores[0, cal.keys >= cutoff], alpha)
    settings = {"threshold": threshold, "temperatures": temperatures.tolist()}
    return SetRule(lambda logits, _: _nested_scores(logits, temperatures) <= threshold, settings)


def running_intersection(mask: np.ndarray) -> np.ndarray:
    result = mask.copy()
    for layer in range(1, len(result)):
        result[layer] &= result[layer - 1]
    return result


def fit_raps_intersected(cal: CalibrationPasses, alpha: float) -> SetRule:
    plain = fit_raps(cal, alpha)
    return SetRule(lambda logits, keys: running_intersection(plain.members(logits, keys)), plain.settings)
