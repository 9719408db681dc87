"""What a policy can promise, and the test of each promise on samples that played no part in choosing it."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from layerlens.analysis.bounds import binomial_lower_bound, mean_is_below
from layerlens.analysis.costs import Costs
from layerlens.analysis.softmax import Readings
from layerlens.errors import LayerlensError
from layerlens.planning.candidates import Family

ACCURACY, MAX_DROP, BUDGET = "accuracy", "max_drop", "budget"


@dataclass(frozen=True)
class Outcomes:
    """Per policy and sample. `ceiling` is the most that a sample can cost."""

    right: np.ndarray
    lost: np.ndarray
    cost: np.ndarray
    ceiling: float

    @classmethod
    def of(cls, family: Family, readings: Readings, costs: Costs) -> "Outcomes":
        exits, correct, prices = family.exits(readings), readings.label_rank == 0, family.costs(costs)
        right = np.take_along_axis(correct, exits, axis=0)
        return cls(right, correct[-1].astype(np.int8) - right, prices[exits], prices[family.layers[-1]])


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
        return mean_is_below(outcomes.cost, self.value, outcomes.ceiling, self.confidence)

    def lower_bound(self, outcomes: Outcomes) -> np.ndarray:
        return binomial_lower_bound(outcomes.right.sum(axis=1), outcomes.right.shape[1], self.confidence)

    def should_pass(self, outcomes: Outcomes, count: int, caution: float = 1) -> np.ndarray:
        """A forecast of `passes` on `count` other samples. It guides choices, and promises nothing."""
        excess = {ACCURACY: self.value - outcomes.right, MAX_DROP: outcomes.lost - self.value}.get(self.kind)
        excess = outcomes.cost - self.value if excess is None else excess
        exact, betting = NormalDist().inv_cdf(self.confidence), np.sqrt(-2 * np.log1p(-self.confidence))
        margin = caution * (exact if self.kind == ACCURACY else betting) * excess.std(axis=1) / np.sqrt(count)
        return excess.mean(axis=1) + margin <= 0
