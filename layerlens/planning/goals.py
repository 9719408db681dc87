"""What a policy can promise, and the test of each promise on samples that played no part in choosing it."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from layerlens.analysis.bounds import binomial_lower_bound, mean_is_below
from layerlens.errors import LayerlensError
from layerlens.planning.outcomes import Outcomes

ACCURACY, MAX_DROP, BUDGET = "accuracy", "max_drop", "budget"


@dataclass(frozen=True)
class Goal:
    kind: str
    value: float
    confidence: float

    @classmethod
    def one_of(cls, confidence: float, **values: float | None) -> "Goal":
        if len(given := {kind: value for kind, value in values.items() if value is not None}) != 1:
            raise LayerlensError("Give exactly one goal: --accuracy, --max-drop or --budget.")
        ((kind, value),) = given.items()
        if not (0 < value < 1 or (kind, value) in ((MAX_DROP, 0), (BUDGET, 1))):
            raise LayerlensError(f"--{kind.replace('_', '-')} is a fraction between 0 and 1, but it is {value}.")
        if not 0.5 <= confidence < 1:
            raise LayerlensError(f"--confidence must be at least 0.5 and below 1, but it is {confidence}.")
        return cls(kind, float(value), float(confidence))

    def passes(self, outcomes: Outcomes) -> np.ndarray:
        if self.kind == ACCURACY:
            return self.lower_bound(outcomes) >= self.value
        if self.kind == MAX_DROP:
            return mean_is_below(outcomes.lost, self.value, 1, self.confidence)
        return mean_is_below(outcomes.cost, self.value, outcomes.prices[-1], self.confidence)

    def lower_bound(self, outcomes: Outcomes) -> np.ndarray:
        return binomial_lower_bound(outcomes.right.sum(axis=1), outcomes.right.shape[1], self.confidence)

    def should_pass(self, outcomes: Outcomes, count: int, caution: float = 1) -> np.ndarray:
        """A forecast of `passes` on `count` other samples. It guides choices, and promises nothing."""
        if self.kind == ACCURACY:
            right = outcomes.right.mean(axis=1)
            excess, spread = self.value - right, np.sqrt(right * (1 - right))
        else:
            values = outcomes.lost if self.kind == MAX_DROP else outcomes.cost
            excess, spread = values.mean(axis=1) - self.value, values.std(axis=1)
        exact, betting = NormalDist().inv_cdf(self.confidence), np.sqrt(-2 * np.log1p(-self.confidence))
        return excess + caution * (exact if self.kind == ACCURACY else betting) * spread / np.sqrt(count) <= 0
