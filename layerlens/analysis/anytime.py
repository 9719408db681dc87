"""Whether a prediction improves as the network goes on. Arrays have shape (layers, samples)."""

import numpy as np

DROP_LEVELS = (0.01, 0.05, 0.1, 0.2, 0.33, 0.5)


def largest_drop(label_probability: np.ndarray) -> np.ndarray:
    """The most that the label's probability has fallen from an earlier exit, up to each exit. 0 if it never has.

    >>> largest_drop(np.array([[0.5], [0.75], [0.25], [0.5]]))[:, 0].tolist()
    [0.0, 0.0, 0.5, 0.5]
    """
    return np.maximum.accumulate(np.maximum.accumulate(label_probability) - label_probability)


def overthinking(correct: np.ndarray) -> np.ndarray:
    """At each exit: the share of samples that were right at some exit so far, less the share right now."""
    return np.logical_or.accumulate(correct).mean(axis=1) - correct.mean(axis=1)


def hindsight_improvability(correct: np.ndarray) -> np.ndarray:
    """At each exit: the share of its mistakes that an earlier exit had right. NaN if it makes none."""
    wrong = 1 - correct.mean(axis=1)
    return np.divide(overthinking(correct), wrong, out=np.full(len(wrong), np.nan), where=wrong > 0)


def gain_per_cost(accuracy: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The accuracy gained at each exit, over the cost added. NaN at the first, and where nothing is added."""
    gained, added = np.diff(accuracy, prepend=np.nan), np.diff(cost, prepend=np.nan)
    return np.divide(gained, added, out=np.full(len(added), np.nan), where=added > 0)
