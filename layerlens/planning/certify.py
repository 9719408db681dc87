"""`plan`: Learn-then-Test. Candidates are tested in a fixed order, and the last one to pass is the policy."""

from collections.abc import Iterator

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.parallel import spans
from layerlens.analysis.seeding import seeded_order
from layerlens.errors import LayerlensError, NotApplicable, require_choice
from layerlens.planning.candidates import PRICES, Family, GateFitter, confidence_family
from layerlens.planning.chance import chance_warning
from layerlens.planning.goals import ACCURACY, BUDGET, MAX_DROP, Goal
from layerlens.planning.outcomes import Trial
from layerlens.planning.policy import Gate, Policy, binding_of
from layerlens.planning.scoring import mean_cost
from layerlens.trace import Trace
from layerlens.trace.full_model import full_model_words, with_classifier

# With fewer samples than this, a gate costs more of them than it saves.
GATE_SAMPLES = 1500
FIT_SHARE, MAX_FIT = 0.25, 4000
TESTED_TOGETHER = 1 << 17


class NotCertified(LayerlensError):
    """`best` is the highest accuracy, or the lowest budget, that can be certified. It is NaN if none can."""

    def __init__(self, message: str, best: float) -> None:
        super().__init__(message)
        self.best = best


def plan(
    trace: Trace,
    *,
    accuracy: float | None = None,
    max_drop: float | None = None,
    budget: float | None = None,
    confidence: float = 0.95,
    cost: str | None = None,
    seed: int = 0,
) -> Policy:
    """Certify a rule for leaving early on the trace's labelled `cal` samples. Give exactly one of the three goals.

    Parameters
    ----------
    trace : Trace
        A classifier's trace.
    accuracy : float, optional
        The cheapest policy that reaches this accuracy.
    max_drop : float, optional
        The cheapest policy that loses at most this much accuracy against the model's own classifier. Where the
        trace has none, that is against its last layer.
    budget : float, optional
        The most accurate policy whose mean cost is within this fraction of the plain model's.
    confidence : float
        The chance that the promise holds.
    cost : str, optional
        `time` or `macs`. By default, measured times where the trace has them.
    seed : int
        Decides which samples choose the candidates, and which test them.

    Raises
    ------
    NotCertified
        If the samples cannot support the goal, or the model is at chance.
    """
    goal = Goal.one_of(confidence, accuracy=accuracy, max_drop=max_drop, budget=budget)
    if not isinstance(trace, Trace):
        raise NotApplicable("A policy is planned on a classifier's trace, as from layerlens.load(run).")
    if warning := chance_warning(trace):
        raise NotCertified(warning, np.nan)
    require_choice("cost for this trace", cost or "macs", ("time", "macs") if trace.times else ("macs",))
    binding, full_model = binding_of(trace), full_model_words(trace)
    if goal.kind == MAX_DROP:
        trace = with_classifier(trace)
    costs = trace.costs_in(cost)
    fit, held, fitter = trace.cached(("plan", seed, costs), lambda: _divided(trace, costs, seed))
    count, last = len(held), len(trace.layers) - 1
    sequence = _gated_sequence(goal, fitter, fit, count) if len(fit) else [confidence_family(last + 1)]
    if goal.kind == BUDGET:
        sequence = [family.rows(np.s_[::-1]) for family in reversed(sequence)]
    passed = _last_to_pass(goal, sequence, held)
    gates: tuple[Gate, ...]
    if goal.kind == MAX_DROP and (passed is None or held.outcomes(passed).cost.mean() >= costs.cut_at(last)):
        # The full model loses nothing against itself.
        gates, spent = (Gate(last, trace.layers[last]),), costs.cut_at(last)
    elif passed is None:
        gates, spent = _refuse_or_cut(goal, sequence[0].rows(np.s_[:1]), held, trace)
    else:
        gates = _gates(passed, trace)
        exits = np.take(passed.layers, held.outcomes(passed).taken[0])
        spent = mean_cost(costs, [gate.layer for gate in gates], exits)
    return Policy(goal, gates, costs.unit, spent, count, binding, full_model)


def _divided(trace: Trace, costs: Costs, seed: int) -> tuple[Trial, Trial, GateFitter]:
    """The samples that choose candidates, those that test them, and the gates of the former."""
    if not len(rows := trace.rows("cal", labelled=True)):
        raise NotApplicable("A policy is certified on labelled `cal` samples, and the trace has none.")
    # Betting bounds need a random order, and files are often sorted by class.
    order, readings = seeded_order(trace.ids[rows], seed, "plan"), trace.readings("cal", labelled=True)
    fitting = min(int(len(rows) * FIT_SHARE), MAX_FIT) if len(rows) >= GATE_SAMPLES else 0
    fit, held = (Trial(readings.take(part), costs) for part in np.split(order, [fitting]))
    return fit, held, GateFitter(fit.readings, fit.correct, costs)


def _gated_sequence(goal: Goal, fitter: GateFitter, fit: Trial, count: int) -> list[Family]:
    """Families from careful to cheap. Everything here is decided on `fit` alone."""
    if goal.kind == BUDGET:
        return [_for_goal(fitter, fit, goal, count)[0]]
    main, main_cost = _for_goal(fitter, fit, goal, count)
    if goal.kind == ACCURACY:
        # The same first candidate for every target, so that its lower bound is a target that will pass.
        return [fitter.family(fitter.worthwhile_layers(PRICES[0])).rows(np.s_[:1]), main]
    # Exits that seldom lose what the last one gets right are the easiest to certify, though they save less.
    harmless, harmless_cost = _for_goal(
        GateFitter(fit.readings, fit.correct | ~fit.correct[-1], fit.costs), fit, goal, count
    )
    if harmless_cost <= main_cost:
        return [harmless]
    outcomes = fit.outcomes(harmless)
    safe = _leading(goal.should_pass(outcomes, count, caution=3))
    cheaper = fit.outcomes(main).cost.mean(axis=1) < (outcomes.cost[safe - 1].mean() if safe else np.inf)
    return [harmless.rows(np.s_[:safe]), main.rows(cheaper)]


def _for_goal(fitter: GateFitter, fit: Trial, goal: Goal, count: int) -> tuple[Family, float]:
    """The family on the exits that pay at the goal's price of compute, and the cost that it should certify."""

    def forecast(family: Family) -> tuple[float, float]:
        family = family.rows(np.s_[::-1]) if goal.kind == BUDGET else family
        outcomes = fit.outcomes(family)
        passing = _leading(goal.should_pass(outcomes, count))
        return family.prices[max(passing - 1, 0)], outcomes.cost[passing - 1].mean() if passing else np.inf

    price, _ = forecast(fitter.family(tuple(range(len(fitter.good)))))
    family = fitter.family(fitter.worthwhile_layers(price))
    return family, forecast(family)[1]


def _leading(passes: np.ndarray) -> int:
    return int(np.logical_and.accumulate(passes).sum())


def _last_to_pass(goal: Goal, sequence: list[Family], held: Trial) -> Family | None:
    def in_turn() -> Iterator[Family]:
        for family in sequence:
            yield from map(family.rows, spans(len(family.thresholds), max(8, TESTED_TOGETHER // len(held))))

    passed = None
    for some in in_turn():
        passing = _leading(goal.passes(held.outcomes(some)))
        passed = some.rows(np.s_[passing - 1 : passing]) if passing else passed
        if passing < len(some.thresholds):
            break
    return passed


def _gates(passed: Family, trace: Trace) -> tuple[Gate, ...]:
    """The same decisions with no needless head: none past an exit that all take, none before a plain cut."""
    thresholds = passed.thresholds[0, :-1]
    final = _leading(thresholds > 0)
    # An exit that nobody takes only matters as evidence for a later gate.
    gated = [at for at in range(final) if np.isfinite(thresholds[at:final]).any()]
    layers = passed.layers
    early = [
        Gate(layers[at], trace.layers[layers[at]], float(thresholds[at]), tuple(passed.weights[at].tolist()))
        for at in gated
    ]
    return (*early, Gate(layers[final], trace.layers[layers[final]]))


def _refuse_or_cut(goal: Goal, first: Family, held: Trial, trace: Trace) -> tuple[tuple[Gate, ...], float]:
    outcomes = held.outcomes(first)
    if goal.kind == ACCURACY:
        best = np.floor(goal.lower_bound(outcomes)[0] * 1000) / 1000
        raise NotCertified(
            f"An accuracy of {goal.value:g} cannot be certified from {len(held):,} calibration samples "
            f"at confidence {goal.confidence:g}. The highest that can is {best:g}.",
            best,
        )
    # A plain cut's cost is known, and needs no test.
    cuts = np.array([held.costs.cut_at(layer) for layer in range(len(trace.layers))])
    if cuts.min() > goal.value:
        best = np.ceil(cuts.min() * 1000) / 1000
        raise NotCertified(f"No exit fits a budget of {goal.value:g}. The lowest that can be met is {best:g}.", best)
    layer = int(np.where(cuts <= goal.value, held.correct.mean(axis=1), -1).argmax())
    return (Gate(layer, trace.layers[layer]),), float(cuts[layer])
