"""What candidate policies do on a part of the calibration samples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.softmax import Readings
from layerlens.planning.candidates import Family
from layerlens.planning.scoring import exit_costs, features_at, gate_scores, gates_taken


@dataclass(frozen=True)
class Outcomes:
    """Per policy and sample. `taken` counts among the kept exits, which `correct` and `prices` describe."""

    taken: np.ndarray
    correct: np.ndarray
    correct_at_last: np.ndarray
    prices: np.ndarray

    @cached_property
    def right(self) -> np.ndarray:
        right = np.zeros(self.taken.shape, bool)
        for at, correct in enumerate(self.correct):
            right |= (self.taken == at) & correct
        return right

    @property
    def lost(self) -> np.ndarray:
        return self.correct_at_last.astype(np.int8) - self.right

    @cached_property
    def cost(self) -> np.ndarray:
        return self.prices.take(self.taken)


class Trial:
    """Some samples' readings (layers, samples), which remember each family's scores."""

    def __init__(self, readings: Readings, costs: Costs) -> None:
        self.readings, self.costs, self.correct = readings, costs, readings.label_rank == 0
        self._scores: dict[tuple[tuple[int, ...], bytes], np.ndarray] = {}

    def __len__(self) -> int:
        return self.correct.shape[1]

    def outcomes(self, family: Family) -> Outcomes:
        layers = list(family.layers)
        if (key := (family.layers, family.weights.tobytes())) not in self._scores:
            self._scores[key] = gate_scores(family.weights, features_at(self.readings, layers))
        taken = gates_taken(self._scores[key], family.thresholds)
        return Outcomes(taken, self.correct[layers], self.correct[-1], exit_costs(self.costs, layers))
