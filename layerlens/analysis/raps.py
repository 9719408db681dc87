"""Regularised adaptive prediction sets (RAPS), each exit on its own."""

import numpy as np

from layerlens.analysis.conformal import CalibrationPasses, SetRule, at_label, conformal_threshold, require_enough
from layerlens.analysis.rows import count_true, row_sum
from layerlens.analysis.seeding import mix, uniform
from layerlens.analysis.softmax import softmax

RAPS_PENALTY, RAPS_FREE_RANKS = 0.01, 5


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
