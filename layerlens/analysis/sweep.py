"""The outcome of an exit rule at every threshold, from one pass over its scores."""

from collections.abc import Sequence

import numpy as np

THRESHOLDS = np.arange(101) / 100


def thresholds_for(scores: np.ndarray) -> np.ndarray:
    """Every 0.01 for scores from 0 to 1. Scores on another scale are tried at their percentiles."""
    finite = scores[np.isfinite(scores)]
    if ((finite > -1e-6) & (finite < 1 + 1e-6)).all():
        return THRESHOLDS
    return np.unique(np.quantile(finite, THRESHOLDS, method="nearest"))


def _reached(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many of the thresholds each score reaches."""
    if thresholds is not THRESHOLDS:
        return np.searchsorted(thresholds, scores, side="right")
    # Five times faster than the binary search.
    nearest = (scores.clip(0, 1) * (len(THRESHOLDS) - 1) + 0.5).astype(np.intp)
    return nearest + (scores >= THRESHOLDS.take(nearest))


def totals_at(exits: np.ndarray, flags: Sequence[np.ndarray]) -> np.ndarray:
    """Count the samples that take each exit, then sum each flag, or weight, over them.

    The flags have shape (layers, samples), and the result (1 + flags, 1, layers).
    """
    at_exit = (flag[exits, np.arange(len(exits))] for flag in flags)
    return np.array([np.bincount(exits, weight, len(flags[0])) for weight in (None, *at_exit)])[:, None]


def totals_by_threshold(scores: np.ndarray, flags: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """As `totals_at`, for scores (layers, samples) and ascending thresholds: (1 + flags, thresholds, layers)."""
    layers, samples = scores.shape
    edges = len(thresholds) + 1
    changes = np.zeros((1 + len(flags), edges, layers))
    # A sample has left under the first `passed` thresholds, so each exit takes it for one range of them.
    passed = np.zeros(samples, np.intp)
    for layer in range(layers):
        reached = _reached(scores[layer], thresholds) if layer < layers - 1 else np.full(samples, len(thresholds))
        taken = np.flatnonzero(reached > passed)
        start, stop = passed.take(taken), reached.take(taken)
        for change, weight in zip(changes, [None, *(flag[layer].take(taken) for flag in flags)], strict=True):
            change[:, layer] = np.bincount(start, weight, edges) - np.bincount(stop, weight, edges)
        passed[taken] = stop
    return changes.cumsum(axis=1)[:, :-1]
