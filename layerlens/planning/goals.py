"""What a policy can promise, and the test of each promise on samples that played no part in choosing it."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from layerlens.analysis.bounds import binomial_lower_bound, mean_is_below
from layerlens.errors import LayerlensError
from layerlens.planning.outcomes import Outcomes

ACCURACY, AGREEMENT, MAX_DROP, BUDGET = "accuracy", "agreement", "max_drop", "budget"
# The goals that are a share of the samples, which the exact binomial tail can test.
SHARES = (ACCURACY, AGREEMENT)


@dataclass(frozen=True)
class Goal:
    kind: str
    value: float
    confidence: float

    @classmethod
    def one_of(cls, confidence: float, **values: float | None) -> "Goal":
        if len(given := {kind: value for kind, value in values.items() if value is not None}) != 1:
            raise LayerlensError("Give exactly one goal: --accuracy, --agreement, --max-drop or --budget.")
        ((kind, value),) = given.items()
        if not (0 < value < 1 or (kind, value) in ((MAX_DROP, 0), (AGREEMENT, 1), (BUDGET, 1))):
            raise LayerlensError(f"--{kind.replace('_', '-')} is a fraction between 0 and 1, but it is {value}.")
        if not 0.5 <= confidence < 1:
            raise LayerlensError(f"--confidence must be at least 0.5 and below 1, but it is {confidence}.")
        return cls(kind, float(value), float(confidence))

    @property
    def is_relative(self) -> bool:
        """Whether it compares with the full model, which therefore meets it by definition."""
        return self.kind in (MAX_DROP, AGREEMENT)

    def passes(self, outcomes: Outcomes) -> np.ndarray:
        if self.kind in SHARES:
            return self.lower_bound(outcomes) >= self.value
        if self.kind == MAX_DROP:
            return mean_is_below(outcomes.lost, self.value, 1, self.confidence)
        return mean_is_below(self._spending(outcomes), self.value, outcomes.prices[-1], self.confidence)

    def _spending(self, outcomes: Outcomes) -> np.ndarray:
        """Values whose plain mean is within the budget exactly if the mean cost, weighted by length, is."""
        return self.value + (outcomes.cost - self.value) * (outcomes.key.sizes / outcomes.key.sizes.max())

    def lower_bound(self, outcomes: Outcomes) -> np.ndarray:
        return binomial_lower_bound(outcomes.right.sum(axis=1), outcomes.right.shape[1], self.confidence)

    def should_pass(self, outcomes: Outcomes, count: int, caution: float = 1) -> np.ndarray:
        """A forecast of `passes` on `count` other samples. It guides choices, and promises nothing."""
        if self.kind in SHARES:
            right = outcomes.right.mean(axis=1)
            excess, spread = self.value - right, np.sqrt(right * (1 - right))
        else:
            values = outcomes.lost if self.kind == MAX_DROP else self._spending(outcomes)
            excess, spread = values.mean(axis=1) - self.value, values.std(axis=1)
        exact, betting = NormalDist().inv_cdf(self.confidence), np.sqrt(-2 * np.log1p(-self.confidence))
        return excess + caution * (exact if self.kind in SHARES else betting) * spread / np.sqrt(count) <= 0
