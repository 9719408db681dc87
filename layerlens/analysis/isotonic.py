"""Isotonic regression of being right on the top confidence."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from layerlens.analysis.calibration import tie_starts
from layerlens.analysis.inputs import as_logits
from layerlens.analysis.parallel import map_tiles
from layerlens.analysis.rows import MASKED, as_labelled_logits, at_least, less, places, row_max, row_sum, with_top
from layerlens.analysis.softmax import top_label

# The predicted class keeps this relative lead, so that rounding cannot change the prediction.
LEAD = 1e-5


@dataclass(frozen=True)
class Isotonic:
    """A rising map from `confidence` to `accuracy`, straight between these points and flat beyond them.

    Call it on logits (samples, classes) for log-probabilities with the same prediction and the new confidence. The
    other classes share the rest in their old proportions, evened out only where one would overtake the prediction.
    """

    confidence: np.ndarray
    accuracy: np.ndarray

    def __call__(self, logits: Any) -> np.ndarray:
        logits = as_logits(logits)
        result = np.empty(logits.shape, np.float32)

        def of_tile(tile: slice) -> None:
            result[tile] = self._log_probabilities(*with_top(logits, tile))

        map_tiles(of_tile, *logits.shape)
        return result

    def of_confidence(self, confidence: Any) -> np.ndarray:
        """The new top confidences, from the old."""
        return np.interp(confidence, self.confidence, self.accuracy)

    def _log_probabilities(self, rows: np.ndarray, prediction: np.ndarray, top: np.ndarray) -> np.ndarray:
        others = less(rows, top)
        at_least(others, MASKED, out=others)
        at_top, even = places(others, prediction), 1 / (rows.shape[1] - 1)
        others.ravel("K")[at_top] = -np.inf
        runner_up = row_max(others)
        others -= runner_up[:, None]
        total = row_sum(np.exp(others)).astype(float)
        new = self.of_confidence(1 / (1 + total * np.exp(runner_up, dtype=float)))
        others += np.log((1 - new) / total).astype(np.float32)[:, None]
        # As shares of the rest: what the runner-up has, and the most that it may have.
        share, limit = 1 / total, new / (1 - new) * (1 - LEAD)
        if len(crowded := np.flatnonzero(share > limit)):
            kept = (limit[crowded] - even) / (share[crowded] - even)
            spread = (1 - kept) * even * (1 - new[crowded])
            others[crowded] = np.log(np.exp(others[crowded]) * np.float32(kept[:, None]) + np.float32(spread[:, None]))
        others.ravel("K")[at_top] = np.log(new)
        return others


def fit_isotonic(logits: Any, labels: Any) -> Isotonic:
    """The rising map from confidence to accuracy of least squared error.

    It stays above 1 / classes, as a top confidence must, and below (n + 1) / (n + 2), so that the NLL stays finite.

    Parameters
    ----------
    logits : array of shape (samples, classes)
    labels : array of shape (samples,)
        Class numbers. Samples with -1 are left out.

    >>> fitted = fit_isotonic([[5, 0]] * 4, [0, 0, 0, 1])
    >>> np.exp(fitted([[0, 6]]), dtype=float).round(2).tolist()
    [[0.25, 0.75]]
    """
    logits, labels = as_labelled_logits(logits, labels)
    prediction, confidence = top_label(logits)
    return fit_to_outcomes(confidence, prediction == labels, logits.shape[1])


def fit_to_outcomes(confidence: np.ndarray, correct: np.ndarray, classes: int) -> Isotonic:
    """The same, from each sample's confidence and whether it was right."""
    from scipy.optimize import isotonic_regression

    order = np.argsort(confidence)
    confidence, correct = confidence.take(order), correct.take(order)
    starts = tie_starts(confidence)
    ties = np.diff(starts, append=len(order))
    fitted = isotonic_regression(np.add.reduceat(correct, starts, dtype=float) / ties, weights=ties)
    steps = np.append(starts, len(order))[fitted.blocks]
    ends = np.unique([steps[:-1], steps[1:] - 1])
    lowest, highest = (1 + 2 * LEAD) / classes, (len(order) + 1) / (len(order) + 2)
    return Isotonic(confidence[ends], np.repeat(fitted.x, ties)[ends].clip(lowest, highest))
