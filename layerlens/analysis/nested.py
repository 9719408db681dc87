"""Nested prediction sets, which hold at all exits at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layerlens.analysis.conformal import (
    CalibrationPasses,
    SetRule,
    at_label,
    conformal_rank,
    conformal_threshold,
    fewest_samples,
    require_enough,
)
from layerlens.analysis.parallel import thread_map
from layerlens.analysis.rows import at_least
from layerlens.analysis.softmax import log_softmax
from layerlens.analysis.temperature import fit_temperature
from layerlens.errors import NotApplicable

MASKED_LOG_PROBABILITY = -1e4
# The weight of the earlier exits in a nested score, and how much sooner an early exit lets a class go.
NESTED_MEMORY, NESTED_URGENCY = 0.2, 0.75
SHAPING_SHARE, SHAPING_MIN, SHAPING_MAX, SHAPING_VALUES = 0.2, 50, 1000, 1 << 24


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
        blend = at_least(blend := log_softmax(scaled), MASKED_LOG_PROBABILITY, out=blend)
        yield np.subtract(np.float32(NESTED_URGENCY * np.log(len(logits) - layer)), blend, out=scaled)


@dataclass(frozen=True, eq=False)
class _Scored:
    """The `worst` score, over the exits, of the label of each sample that may set a threshold."""

    temperatures: np.ndarray
    worst: np.ndarray
    labels: np.ndarray

    def scores(self, logits: np.ndarray, _: np.ndarray) -> np.ndarray:
        return np.array(list(_nested_scores(logits, self.temperatures)))


def _score(cal: CalibrationPasses, alpha: float) -> _Scored:
    """A seeded part of the samples fits temperatures for the score, and only the others set thresholds."""
    require_enough(len(cal.labels), alpha)
    if (_score, alpha) in cal.fitted:
        return cal.fitted[_score, alpha]
    count = min(int(len(cal.labels) * SHAPING_SHARE), SHAPING_MAX, SHAPING_VALUES // (cal.layers * cal.classes))
    temperatures, shapes = np.ones(cal.layers), np.zeros(len(cal.keys), bool)
    if count >= SHAPING_MIN and conformal_rank(len(cal.labels) - count, alpha) <= len(cal.labels) - count:
        shaping = cal.sample.first(count)
        fits = list(thread_map(lambda layer: fit_temperature(layer, shaping.labels), shaping.logits()))
        temperatures = np.array([1.0 if fit.at_bound else fit.temperature for fit in fits])
        shapes = cal.keys <= shaping.keys.max()

    def worst_score(logits: np.ndarray, labels: np.ndarray, _: np.ndarray) -> np.ndarray:
        return np.max([at_label(scores, labels) for scores in _nested_scores(logits, temperatures)], 0, keepdims=True)

    cal.fitted[_score, alpha] = _Scored(temperatures, cal.gather(worst_score)[0, ~shapes], cal.labels[~shapes])
    return cal.fitted[_score, alpha]


def fit_nested(cal: CalibrationPasses, alpha: float) -> SetRule:
    scored = _score(cal, alpha)
    threshold = conformal_threshold(scored.worst, alpha)
    settings = {"threshold": threshold, "temperatures": scored.temperatures.tolist()}
    return SetRule(scored.scores, settings, intersect=True, limit=np.array(threshold, np.float32))


def fit_nested_by_class(cal: CalibrationPasses, alpha: float) -> SetRule:
    """Each class's own samples set its threshold. A class with too few has none, and is in every set."""
    scored = _score(cal, alpha)
    counts, needed = np.bincount(scored.labels, minlength=cal.classes), fewest_samples(alpha)
    if counts.max() < needed:
        raise NotApplicable(
            f"coverage {1 - alpha:g} in a class needs {needed:,} of its `cal` samples to set a threshold, "
            f"and the largest class has {counts.max():,}"
        )
    by_class = np.split(scored.worst[np.argsort(scored.labels)], np.cumsum(counts)[:-1])
    limits = np.array([conformal_threshold(scores, alpha) for scores in by_class], np.float32)
    # A class that no sample has still stays out wherever the model masks it.
    limits[counts == 0] = -MASKED_LOG_PROBABILITY / 2
    settings = {"always_in": np.flatnonzero(counts < needed).tolist(), "temperatures": scored.temperatures.tolist()}
    return SetRule(scored.scores, settings, intersect=True, limit=limits)
