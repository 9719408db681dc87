"""`plan`: Learn-then-Test. Candidates are tested in a fixed order, and the last one to pass is the policy."""

from collections.abc import Iterator

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.parallel import spans
from layerlens.analysis.seeding import seeded_order
from layerlens.errors import LayerlensError, NotApplicable, require_choice
from layerlens.planning.candidates import FINE_LEVELS, LEVELS, PRICES, Family, GateFitter, confidence_family
from layerlens.planning.chance import chance_warning
from layerlens.planning.goals import ACCURACY, AGREEMENT, BUDGET, MAX_DROP, Goal
from layerlens.planning.outcomes import Trial
from layerlens.planning.policy import Gate, Policy, binding_of
from layerlens.planning.scoring import mean_cost
from layerlens.planning.standards import LABELS, MODEL, judged_by, standard_for
from layerlens.trace import Trace
from layerlens.trace.full_model import full_model_words, with_classifier

# With fewer samples than this, a gate costs more of them than it saves.
GATE_SAMPLES, AGREEMENT_GATE_SAMPLES = 1500, 1200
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
    agreement: float | None = None,
    max_drop: float | None = None,
    budget: float | None = None,
    confidence: float = 0.95,
    cost: str | None = None,
    seed: int = 0,
) -> Policy:
    """Certify a rule for leaving early on the trace's `cal` samples. Give exactly one of the four goals.

    Parameters
    ----------
    trace : Trace
        A classifier's trace.
    accuracy : float, optional
        The cheapest policy that reaches this accuracy. It needs labels.
    agreement : float, optional
        The cheapest policy that gives the full model's prediction for this share of samples. It needs no labels.
    max_drop : float, optional
        The cheapest policy that loses at most this much accuracy against the model's own classifier. Where the
        trace has none, that is against its last layer. A sample with no label counts as lost if it disagrees.
    budget : float, optional
        The most accurate policy whose mean cost is within this fraction of the plain model's.
        Without labels, the one that agrees most with the full model.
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
    goal = Goal.one_of(confidence, accuracy=accuracy, agreement=agreement, max_drop=max_drop, budget=budget)
    if not isinstance(trace, Trace):
        raise NotApplicable("A policy is planned on a classifier's trace, as from layerlens.load(run).")
    if reason := trace.provenance.get("why_uncut"):
        raise NotApplicable(f"This model cannot exit early, as it cannot be cut. Tracing gave: {reason}")
    return certify(trace, goal, cost, seed)


def certify(trace: Trace, goal: Goal, cost: str | None, seed: int) -> Policy:
    """`plan`, also for a model that could not run the policy."""
    if warning := chance_warning(trace):
        raise NotCertified(warning, np.nan)
    require_choice("cost for this trace", cost or "macs", ("time", "macs") if trace.times else ("macs",))
    binding, full_model = binding_of(trace), full_model_words(trace)
    standard = standard_for(trace, goal.kind)
    if goal.kind == MAX_DROP or standard != LABELS:
        trace = with_classifier(trace)
    costs = trace.costs_in(cost)
    fit, held, fitter = trace.cached(("plan", standard, seed, costs), lambda: _divided(trace, standard, costs, seed))
    tested = goal
    if goal.kind == MAX_DROP and standard == MODEL:
        tested = Goal(AGREEMENT, 1 - goal.value, goal.confidence)
    sequence = _sequence(tested, fitter, fit, held)
    passed, last = _last_to_pass(tested, sequence, held), len(trace.layers) - 1
    saves = passed is not None and held.outcomes(passed).mean_cost[0] < costs.cut_at(last)
    gates: tuple[Gate, ...]
    if goal.kind in (MAX_DROP, AGREEMENT) and not saves:
        # The full model loses nothing against itself, and always agrees.
        gates, spent = (Gate(last, trace.layers[last]),), costs.cut_at(last)
    elif passed is None:
        gates, spent = _refuse_or_cut(goal, sequence[0].rows(np.s_[:1]), held, trace)
    else:
        gates = _gates(passed, trace)
        exits = np.take(passed.layers, held.outcomes(passed).taken[0])
        spent = mean_cost(costs, [gate.layer for gate in gates], exits, held.sizes)
    return Policy(goal, gates, costs.unit, spent, len(held), binding, full_model, standard)


def _divided(trace: Trace, standard: str, costs: Costs, seed: int) -> tuple[Trial, Trial, GateFitter]:
    """The samples that choose candidates, those that test them, and the gates of the former."""
    if not len(trace.rows("cal")):
        raise NotApplicable("A policy is certified on `cal` samples, and the trace has none.")
    if not len(rows := (judged := judged_by(trace, standard)).rows):
        raise NotApplicable(
            "--accuracy needs labels, and the `cal` samples have none. Use --agreement, such as --agreement 0.97: "
            "the share of samples that get the full model's prediction."
        )
    # Betting bounds need a random order, and files are often sorted by class.
    order = seeded_order(trace.ids[rows], seed, "plan")
    lengths = np.ones(len(rows)) if trace.lengths is None else trace.lengths[rows]
    enough = AGREEMENT_GATE_SAMPLES if standard == MODEL else GATE_SAMPLES
    fitting = min(int(len(rows) * FIT_SHARE), MAX_FIT) if len(rows) >= enough else 0
    fit, held = (
        Trial(judged.readings.take(part), judged.right.take(part, axis=1), costs, lengths[part])
        for part in np.split(order, [fitting])
    )
    return fit, held, GateFitter(fit.readings, fit.correct, costs, fit.sizes)


def _sequence(goal: Goal, fitter: GateFitter, fit: Trial, held: Trial) -> list[Family]:
    """The candidates in the order of their tests. Of `held`, only the size is used."""
    if len(fit):
        sequence = _gated_sequence(goal, fitter, fit, len(held))
    else:
        sequence = [confidence_family(len(fit.correct), FINE_LEVELS if goal.kind == AGREEMENT else LEVELS)]
    return [family.rows(np.s_[::-1]) for family in reversed(sequence)] if goal.kind == BUDGET else sequence


def _gated_sequence(goal: Goal, fitter: GateFitter, fit: Trial, count: int) -> list[Family]:
    """Families from careful to cheap. Everything here is decided on `fit` alone."""
    if goal.kind == BUDGET:
        return [_for_goal(fitter, fit, goal, count)[0]]
    main, main_cost = _for_goal(fitter, fit, goal, count)
    if goal.kind == AGREEMENT:
        return [main]
    if goal.kind == ACCURACY:
        # The same first candidate for every target, so that its lower bound is a target that will pass.
        return [fitter.family(fitter.worthwhile_layers(PRICES[0])).rows(np.s_[:1]), main]
    # Exits that seldom lose what the last one gets right are the easiest to certify, though they save less.
    harmless, harmless_cost = _for_goal(
        GateFitter(fit.readings, fit.correct | ~fit.correct[-1], fit.costs, fit.sizes), fit, goal, count
    )
    if harmless_cost <= main_cost:
        return [harmless]
    outcomes = fit.outcomes(harmless)
    safe = _leading(goal.should_pass(outcomes, count, caution=3))
    cheaper = fit.outcomes(main).mean_cost < (outcomes.mean_cost[safe - 1] if safe else np.inf)
    return [harmless.rows(np.s_[:safe]), main.rows(cheaper)]


def _for_goal(fitter: GateFitter, fit: Trial, goal: Goal, count: int) -> tuple[Family, float]:
    """The family on the exits that pay at the goal's price of compute, and the cost that it should certify."""

    def forecast(family: Family) -> tuple[float, float]:
        family = family.rows(np.s_[::-1]) if goal.kind == BUDGET else family
        outcomes = fit.outcomes(family)
        passing = _leading(goal.should_pass(outcomes, count))
        return family.prices[max(passing - 1, 0)], outcomes.mean_cost[passing - 1] if passing else np.inf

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
