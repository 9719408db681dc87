"""What candidate policies do on a part of the calibration samples."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.softmax import Readings
from layerlens.planning.candidates import Family
from layerlens.planning.scoring import exit_costs, features_at, gate_scores, gates_taken


@dataclass(frozen=True)
class Key:
    """What judges some samples: the answers that count as right, and where the full model gives them.

    `classes` are the same answers, or -1 where a sample's class is not known. `sizes` are lengths, with a mean of 1.
    """

    answers: np.ndarray
    full_is_right: np.ndarray
    classes: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True)
class Outcomes:
    """`taken` and `right` are per policy and sample. `taken` counts among the kept exits, which cost `prices`."""

    taken: np.ndarray
    right: np.ndarray
    prices: np.ndarray
    key: Key

    @property
    def lost(self) -> np.ndarray:
        return self.key.full_is_right.astype(np.int8) - self.right

    @cached_property
    def cost(self) -> np.ndarray:
        return self.prices.take(self.taken)

    @cached_property
    def mean_cost(self) -> np.ndarray:
        return (self.cost * self.key.sizes).mean(axis=1)


@dataclass(frozen=True)
class Trial:
    """Some samples' readings (layers, samples), which remember each family's scores."""

    readings: Readings
    key: Key
    costs: Costs
    _scores: dict[tuple[tuple[int, ...], bytes], np.ndarray] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.key.answers)

    @cached_property
    def correct(self) -> np.ndarray:
        return self.readings.prediction == self.key.answers

    def outcomes(self, family: Family) -> Outcomes:
        layers = list(family.layers)
        if (name := (family.layers, family.weights.tobytes())) not in self._scores:
            self._scores[name] = gate_scores(family.weights, features_at(self.readings, layers))
        taken = gates_taken(self._scores[name], family.thresholds)
        right = self.correct[layers].take(taken * np.int64(len(self)) + np.arange(len(self)))
        return Outcomes(taken, right, exit_costs(self.costs, layers), self.key)
