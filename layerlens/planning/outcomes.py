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
    """Per policy and sample. `taken` counts among the kept exits, which `correct` and `prices` describe.

    `sizes` are the samples' lengths, with a mean of 1.
    """

    taken: np.ndarray
    correct: np.ndarray
    correct_at_last: np.ndarray
    prices: np.ndarray
    sizes: np.ndarray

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

    @property
    def mean_cost(self) -> np.ndarray:
        return (self.cost * self.sizes).mean(axis=1)


class Trial:
    """Some samples' readings (layers, samples), which remember each family's scores.

    `correct` marks the answers that count as right.
    """

    def __init__(self, readings: Readings, correct: np.ndarray, costs: Costs, lengths: np.ndarray) -> None:
        self.readings, self.correct, self.costs = readings, correct, costs
        self.sizes = lengths / lengths.mean() if len(lengths) else lengths
        self._scores: dict[tuple[tuple[int, ...], bytes], np.ndarray] = {}

    def __len__(self) -> int:
        return self.correct.shape[1]

    def outcomes(self, family: Family) -> Outcomes:
        layers = list(family.layers)
        if (key := (family.layers, family.weights.tobytes())) not in self._scores:
            self._scores[key] = gate_scores(family.weights, features_at(self.readings, layers))
        taken = gates_taken(self._scores[key], family.thresholds)
        return Outcomes(taken, self.correct[layers], self.correct[-1], exit_costs(self.costs, layers), self.sizes)
