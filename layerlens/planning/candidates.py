"""Families of gated policies, fitted on the first part of the calibration samples and ordered careful to cheap."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.gate import CONFIDENCE_WEIGHTS, best_thresholds, fit_gates
from layerlens.analysis.softmax import Readings
from layerlens.planning.scoring import exit_costs, features_at, gate_scores, gates_taken

# Accuracy given up for saving the whole cost of the full model.
PRICES = np.geomspace(2e-3, 8, 24)
CANDIDATES = 300
# Choosing among exits takes time with the square of their number, and neighbours in a deep model differ little.
MAX_EXITS = 24
# The gain, in accuracy, below which an exit is taken not to pay for its head.
WORTH_KEEPING = 2e-4
LEVELS = np.concatenate([[np.inf], 1 - np.geomspace(1e-4, 0.05, 24), np.linspace(0.945, 0, 190)])
# Even in log odds. High agreement needs thresholds near 1, where a small step moves many samples.
FINE_LEVELS = np.concatenate([[np.inf], 1 / (1 + np.exp(np.linspace(-13, 7, 801))), [0]])


@dataclass(frozen=True)
class Family:
    """Policies that share `layers` and their gates' `weights`, with one row of `thresholds` each."""

    layers: tuple[int, ...]
    weights: np.ndarray
    thresholds: np.ndarray
    prices: np.ndarray

    def rows(self, index: np.ndarray | slice) -> "Family":
        return replace(self, thresholds=self.thresholds[index], prices=self.prices[index])


def confidence_family(layers: int, levels: np.ndarray = LEVELS) -> Family:
    """One threshold on the confidence at every exit. It has nothing to fit."""
    thresholds = np.repeat(levels[:, None], layers, axis=1)
    return Family(tuple(range(layers)), np.tile(CONFIDENCE_WEIGHTS, (layers, 1)), thresholds, np.zeros(len(levels)))


def plain_cut(layer: int) -> Family:
    """The one policy under which every sample leaves at `layer`."""
    return Family((layer,), CONFIDENCE_WEIGHTS[None], np.zeros((1, 1)), np.zeros(1))


class GateFitter:
    """`good` (layers, samples) marks the outcomes to aim for. `sizes` are the samples' lengths, with a mean of 1."""

    def __init__(self, readings: Readings, good: np.ndarray, costs: Costs, sizes: np.ndarray) -> None:
        self.readings, self.good, self.costs, self.sizes = readings, good, costs, sizes
        # Plans for several goals ask for much the same.
        self.family, self.worthwhile_layers = cache(self._family), cache(self._worthwhile_layers)

    def _family(self, layers: tuple[int, ...]) -> Family:
        good = self.good[list(layers)]
        weights, scores = _fitted(list(features_at(self.readings, layers)), good)
        costs, order = exit_costs(self.costs, layers), np.argsort(-scores)

        def spaced(prices: np.ndarray, count: int) -> Family:
            """`count` policies from those at `prices`, filled in so that they are evenly spaced in cost."""
            thresholds, _ = best_thresholds(scores, _rewards(scores, good), np.outer(costs, self.sizes), prices, order)
            spent = (costs[gates_taken(scores, thresholds)] * self.sizes).mean(axis=1)
            travelled = np.cumsum(np.abs(np.diff(spent, prepend=spent[0])) + 1e-3)
            places = np.linspace(travelled[0], travelled[-1], count)
            filled = np.array([np.interp(places, travelled, column) for column in np.minimum(thresholds, 1).T]).T
            return Family(layers, weights, np.where(filled < 1, filled, np.inf), np.interp(places, travelled, prices))

        return spaced(spaced(PRICES, len(PRICES)).prices, CANDIDATES)

    @cached_property
    def shortlist(self) -> tuple[int, ...]:
        """The exits to choose from: the best of each stretch of the model, and the last."""
        last, accuracy = len(self.good) - 1, self.good.mean(axis=1)
        stretches = np.array_split(np.arange(last), MAX_EXITS)
        return (*(int(layers[accuracy[layers].argmax()]) for layers in stretches if len(layers)), last)

    @cached_property
    def _each_alone(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores, rewards and order of gates that see no earlier exit."""
        features = [next(features_at(self.readings, [layer])) for layer in self.shortlist]
        good = self.good[list(self.shortlist)]
        _, scores = _fitted(features, good)
        return scores, _rewards(scores, good), np.argsort(-scores)

    def _worthwhile_layers(self, price: float) -> tuple[int, ...]:
        """Drops exits, the least useful first, while they do not pay for their heads. The last always stays."""
        scores, rewards, order = self._each_alone

        def value(kept: list[int]) -> float:
            costs = np.outer(exit_costs(self.costs, [self.shortlist[at] for at in kept]), self.sizes)
            return best_thresholds(scores[kept], rewards[kept], costs, np.array([price]), order[kept])[1][0]

        kept = list(range(len(scores)))
        best = value(kept)
        losses = {layer: best - value([other for other in kept if other != layer]) for layer in kept[:-1]}
        for layer in sorted(losses, key=losses.__getitem__):
            if (without := value([other for other in kept if other != layer])) > best - WORTH_KEEPING:
                kept.remove(layer)
                best = without
        return tuple(self.shortlist[at] for at in kept)


def _rewards(scores: np.ndarray, good: np.ndarray) -> np.ndarray:
    """Mostly what the gates expect, since thresholds fitted to the outcomes alone follow their noise."""
    return 0.75 * scores + 0.25 * good


def _fitted(features: list[np.ndarray], good: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights of one gate per exit, and their scores."""
    weights = fit_gates(features, good)
    return weights, gate_scores(weights, features)
