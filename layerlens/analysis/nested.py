"""Nested prediction sets, which hold at all exits at once."""

from collections.abc import Iterator

import numpy as np

from layerlens.analysis.conformal import (
    CalibrationPasses,
    SetRule,
    at_label,
    conformal_rank,
    conformal_threshold,
    require_enough,
    running_intersection,
)
from layerlens.analysis.parallel import thread_map
from layerlens.analysis.rows import at_least
from layerlens.analysis.softmax import log_softmax
from layerlens.analysis.temperature import fit_temperature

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
        blend = at_least(blend := log_softmax(scaled), -1e4, out=blend)
        yield np.subtract(np.float32(NESTED_URGENCY * np.log(len(logits) - layer)), blend, out=scaled)


def fit_nested(cal: CalibrationPasses, alpha: float) -> SetRule:
    """A seeded part of the samples fits temperatures for the score, and only the others set the threshold."""
    require_enough(len(cal.labels), alpha)
    count = min(int(len(cal.labels) * SHAPING_SHARE), SHAPING_MAX, SHAPING_VALUES // (cal.layers * cal.classes))
    temperatures, shapes = np.ones(cal.layers), np.zeros(len(cal.keys), bool)
    if count >= SHAPING_MIN and conformal_rank(len(cal.labels) - count, alpha) <= len(cal.labels) - count:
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
