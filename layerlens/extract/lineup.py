"""Which exits a run has, which of them get probes, and what each costs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.errors import LayerlensError
from layerlens.heads.modules import Head
from layerlens.models.exits import Site
from layerlens.models.tapped import TappedModel

OWN_EXITS, BAYESIAN = "own", "bayesian"


def choose_probe(probe: str | None, tapped: TappedModel, regression: bool) -> str:
    """A kind of probe, or `own` for a model's own exits, or `bayesian` for regression."""
    if regression and tapped.has_exits and not all(tap.before for tap in tapped.taps):
        raise LayerlensError("Not every exit ends in a torch.nn.Linear, so name the exits' features with --taps.")
    if probe and regression:
        raise LayerlensError("Regression always uses Bayesian linear heads. Drop --probe.")
    if probe and tapped.has_exits:
        raise LayerlensError("This model has exits of its own. Drop --probe, or name modules to probe with --taps.")
    if regression:
        return BAYESIAN
    return OWN_EXITS if tapped.has_exits else probe or "linear"


@dataclass(frozen=True)
class Lineup:
    """The exits, by their `positions` among the model's sites. The first `probes` are fitted, and the rest its own.

    The first `layers` are the trace's. That is all of them, except for the classifier after the paper's probes.
    """

    tapped: TappedModel
    positions: list[int]
    probes: int
    layers: int

    @classmethod
    def of(cls, tapped: TappedModel, probe: str, classifier: bool) -> "Lineup":
        """`classifier` says whether the model's own outputs are about the data's classes."""
        count = tapped.probed
        if probe == OWN_EXITS or not classifier:
            return cls(tapped, list(range(count)), 0 if probe == OWN_EXITS else count, count)
        if probe == "paper":
            return cls(tapped, [*range(count), len(tapped.sites) - 1], count, count)
        # The classifier takes the place of the probe that reads what it reads.
        probes = count - tapped.reaches_end
        return cls(tapped, [*range(probes), len(tapped.sites) - 1], probes, probes + 1)

    @property
    def has_classifier(self) -> bool:
        """Whether the last exit is the classifier of a model that has no other exits."""
        return not self.tapped.has_exits and self.probes < len(self.positions)

    @property
    def sites(self) -> list[Site]:
        sites = [self.tapped.sites[position] for position in self.positions]
        return [*sites[:-1], self.tapped.classifier] if self.has_classifier else sites

    @property
    def to_the_end(self) -> list[int]:
        """The exits' positions, and then that of the model's output if they stop short of it."""
        reaches_end = self.has_classifier or self.tapped.reaches_end
        return self.positions if reaches_end else [*self.positions, len(self.tapped.taps) - 1]

    def macs(self, heads: Sequence[Head]) -> Costs:
        stages, branches = self.tapped.macs(self.to_the_end)
        branches[: len(heads)] += [head.macs for head in heads]
        return self.costs(stages, branches, "MACs")

    def costs(self, stages: np.ndarray, heads: np.ndarray, unit: str) -> Costs:
        """From those of each position in `to_the_end`."""
        plain = float(stages.sum() + heads[-1]) or 1.0
        return Costs(tuple(stages[: self.layers].tolist()), tuple(heads[: self.layers].tolist()), plain, unit)
