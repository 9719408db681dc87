"""How gates score samples, where the samples then leave, and what that costs."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.decisions import first_layer
from layerlens.analysis.gate import gate_features, gate_score, supports
from layerlens.analysis.softmax import Readings

# Up to this many, comparing each exit with all before it is quicker than sorting.
FEW_GATES = 24


def features_at(readings: Readings, layers: Sequence[int]) -> Iterator[np.ndarray]:
    """The features of the gate at each of `layers`. A gate sees its own exit and the earlier of those."""
    kept = readings.select(list(layers))
    known = supports(kept) if len(layers) > FEW_GATES else [None] * len(layers)
    return (gate_features(kept.select(np.s_[: at + 1]), support) for at, support in enumerate(known))


def gate_scores(weights: Iterable[np.ndarray], features: Iterable[np.ndarray]) -> np.ndarray:
    """Of shape (gates, samples)."""
    return np.array(list(map(gate_score, weights, features)))


def gates_taken(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """The gate that each sample leaves at, as (policies, samples), for `thresholds` of shape (policies, gates)."""
    return first_layer(scores[:, None] >= thresholds.T[..., None])


def exit_costs(costs: Costs, layers: Sequence[int]) -> np.ndarray:
    """The cost of leaving at each of `layers` if only their heads run, as a fraction of the full model's."""
    return costs.at_exits(layers)[list(layers)] / costs.plain


def mean_cost(costs: Costs, layers: Sequence[int], exits: np.ndarray, lengths: np.ndarray | None = None) -> float:
    """Of samples that leave at the layers `exits`, which are among `layers`. Each counts by its length, if given."""
    return float(np.average(exit_costs(costs, layers)[np.searchsorted(layers, exits)], weights=lengths))
