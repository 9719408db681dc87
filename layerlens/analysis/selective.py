"""Selective prediction: how well confidence puts the right answers before the wrong ones."""

from typing import Any

import numpy as np

from layerlens.analysis.calibration import as_outcomes, tie_starts


class Ranking:
    """Samples from the most confident to the least. Equally confident samples share their mistakes evenly.

    Parameters
    ----------
    confidence : array of shape (samples,)
        The probability of each predicted class.
    correct : array of shape (samples,)
        Whether that class is the label.

    >>> ranking = Ranking([0.9, 0.8, 0.7, 0.6], [1, 0, 1, 1])
    >>> ranking.risk.round(2).tolist(), round(ranking.auroc, 2)
    ([0.0, 0.5, 0.33, 0.25], 0.33)
    """

    def __init__(self, confidence: Any, correct: Any) -> None:
        confidence, correct = as_outcomes(confidence, correct)
        self.order = np.argsort(-confidence)
        self.confidence, self.wrong = confidence.take(self.order), 1 - correct.take(self.order).astype(float)
        self._starts = tie_starts(self.confidence)
        self._kept = np.arange(1.0, len(correct) + 1)
        self._shared = self._within_ties(self.wrong)
        self._mistakes = np.cumsum(self._shared)
        # The error of the k most confident samples, for k from 1.
        self.risk = self._mistakes / self._kept

    @property
    def aurc(self) -> float:
        """The mean risk over all coverages."""
        return float(self.risk.mean())

    @property
    def best_aurc(self) -> float:
        """The AURC at this accuracy, if every mistake came last."""
        return float((1 - (len(self.wrong) - self.wrong.sum()) / self._kept).clip(0).mean())

    @property
    def auroc(self) -> float:
        """The chance that a right answer is more confident than a wrong one. NaN without both."""
        wrong = self.wrong.sum()
        if not 0 < wrong < len(self.wrong):
            return np.nan
        # Mann and Whitney's statistic, from the sum of the mistakes' ranks.
        pairs = (self._shared * self._kept).sum() - wrong * (wrong + 1) / 2
        return float(pairs / (wrong * (len(self.wrong) - wrong)))

    def aurc_influence(self) -> np.ndarray:
        """Per sample, in the order given: a resample moves the AURC as it moves the mean of these, to first order."""
        weight, expected = (self._within_ties(np.cumsum((top / self._kept)[::-1])[::-1]) for top in (1, self.risk))
        return self._as_given(self._within_ties(self.risk) + self.wrong * weight - expected)

    def auroc_influence(self) -> np.ndarray:
        """The same for the AUROC (DeLong et al., 1988)."""
        if np.isnan(auroc := self.auroc):
            return np.full(len(self.wrong), np.nan)
        error = self.wrong.mean()
        wrong_before = self._within_ties(self._mistakes - self._shared / 2) / len(self.wrong)
        right_before = self._within_ties(self._kept - 0.5) / len(self.wrong) - wrong_before
        if_wrong = (right_before / (1 - error) - auroc) / error
        if_right = (1 - wrong_before / error - auroc) / (1 - error)
        return self._as_given(self.wrong * if_wrong + (1 - self.wrong) * if_right)

    def _within_ties(self, values: np.ndarray) -> np.ndarray:
        if len(self._starts) == len(values):
            return values
        sizes = np.diff(self._starts, append=len(values))
        return np.repeat(np.add.reduceat(values, self._starts) / sizes, sizes)

    def _as_given(self, ranked: np.ndarray) -> np.ndarray:
        values = np.empty_like(ranked)
        values[self.order] = ranked
        return values
