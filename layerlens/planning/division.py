"""Which calibration samples choose the candidates and which test them, and how each form of the model does on them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.seeding import seeded_order
from layerlens.errors import NotApplicable
from layerlens.planning.candidates import GateFitter
from layerlens.planning.outcomes import Key, Trial
from layerlens.planning.standards import BOTH, LABELS, MODEL, right_answers
from layerlens.trace import Trace

# With fewer samples than this, a gate costs more of them than it saves.
GATE_SAMPLES, AGREEMENT_GATE_SAMPLES = 1500, 1200
# With two classes, margin and entropy say nothing that the confidence does not, so a gate has less to gain.
BINARY_GATE_SAMPLES = 2500
FIT_SHARE, MAX_FIT = 0.25, 4000


@dataclass(frozen=True)
class Part:
    """Samples, by their `places` among the `cal` samples."""

    places: np.ndarray
    key: Key

    def __len__(self) -> int:
        return len(self.places)

    def on(self, trace: Trace, costs: Costs) -> Trial:
        return Trial(trace.readings("cal").take(self.places), self.key, costs)


@dataclass(frozen=True)
class Division:
    """`choosing` and `certifying` hold one sample of each independent draw, of the `samples` that can be judged.

    `guarding` has one of each class in each draw. It only ever makes a policy more careful, so it may overlap both.
    """

    choosing: Part
    certifying: Part
    guarding: Part
    samples: int


def divide(trace: Trace, standard: str, seed: int) -> Division:
    """The trace's last layer is taken for the full model."""
    return trace.cached(("division", standard, seed), lambda: _divide(trace, standard, seed))


def _divide(trace: Trace, standard: str, seed: int) -> Division:
    if not len(rows := trace.rows("cal")):
        raise NotApplicable("A policy is certified on `cal` samples, and the trace has none.")
    labels, ids, units = trace.labels[rows], trace.ids[rows], trace.units()[rows]
    judged = np.flatnonzero(labels >= 0) if standard == LABELS else np.arange(len(rows))
    if not len(judged):
        raise NotApplicable(
            "--accuracy needs labels, and the `cal` samples have none. Use --agreement, such as --agreement 0.97: "
            "the share of samples that get the full model's prediction."
        )
    answers, full = right_answers(trace, standard), trace.readings("cal").prediction[-1]
    lengths = np.ones(len(rows)) if trace.lengths is None else trace.lengths[rows]

    def part(places: np.ndarray, classes: np.ndarray) -> Part:
        sizes = lengths[places] / (lengths[places].mean() if len(places) else 1)
        return Part(places, Key(answers[places], full[places] == answers[places], classes[places], sizes))

    def one_of_each(kinds: np.ndarray) -> np.ndarray:
        return shuffled[np.unique(kinds[shuffled], return_index=True)[1]]

    shuffled = judged[seeded_order(ids[judged], seed, "draw")]
    draws = one_of_each(units)
    # Betting bounds need a random order, and files are often sorted by class.
    draws = draws[seeded_order(ids[draws], seed, "plan")]
    enough = AGREEMENT_GATE_SAMPLES if standard == MODEL else GATE_SAMPLES
    if standard == MODEL and len(trace.classes) == 2:
        enough = BINARY_GATE_SAMPLES
    is_divided = len(draws) >= enough or trace.is_fitted_on_cal
    fitting = min(int(len(draws) * FIT_SHARE), MAX_FIT) if is_divided else 0
    known = labels if standard == BOTH else answers
    guarding = one_of_each(units.astype(np.int64) * len(trace.classes) + answers)
    return Division(part(draws[:fitting], known), part(draws[fitting:], known), part(guarding, answers), len(judged))


class Chooser:
    """All that may decide the candidates of one variant: the choosing samples, and how many others will test them."""

    def __init__(self, trial: Trial, count: int) -> None:
        self.trial, self.count = trial, count

    @cached_property
    def for_right(self) -> GateFitter:
        return self._fitter(self.trial.correct)

    @cached_property
    def for_harmless(self) -> GateFitter:
        """Gates that ask whether leaving loses something that the full model gets right."""
        return self._fitter(self.trial.correct | ~self.trial.key.full_is_right)

    def _fitter(self, good: np.ndarray) -> GateFitter:
        return GateFitter(self.trial.readings, good, self.trial.costs, self.trial.key.sizes)


class Variant:
    """One form of the model, such as in float or in int8, on each part of a division."""

    def __init__(self, trace: Trace, division: Division, costs: Costs) -> None:
        self.chooser = Chooser(division.choosing.on(trace, costs), len(division.certifying))
        self.certifying = division.certifying.on(trace, costs)
        self.guarding = division.guarding.on(trace, costs)


def relative_to(exact: Trace, variant: Trace, cost: str | None) -> Costs:
    """The variant's costs, to be read as fractions of the exact full model's."""
    return replace(variant.costs_in(cost), plain=exact.costs_in(cost).plain)
