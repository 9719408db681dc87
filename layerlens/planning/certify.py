"""`plan`: from a trace and a goal to a certified policy."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from layerlens.errors import LayerlensError, NotApplicable, require_choice
from layerlens.planning.audit import disagreement_bound
from layerlens.planning.candidates import Family, plain_cut
from layerlens.planning.chance import chance_warning
from layerlens.planning.division import Variant, divide, relative_to
from layerlens.planning.exam import Exam, by_preference, first_to_keep_classes, passing
from layerlens.planning.goals import BUDGET, MAX_DROP, Goal
from layerlens.planning.outcomes import Trial
from layerlens.planning.policy import Gate, Policy, binding_of
from layerlens.planning.rescaling import refitted_temperatures, rescaled
from layerlens.planning.scoring import mean_cost
from layerlens.planning.sequence import Step, leading, sequence_for
from layerlens.planning.standards import LABELS, standard_for
from layerlens.planning.times import timed_at
from layerlens.trace import Trace
from layerlens.trace.full_model import full_model_words, full_predictions, with_classifier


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
    class_drop: float | None = None,
    confidence: float = 0.95,
    cost: str | None = None,
    batch_size: int | None = None,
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
        The most accurate policy whose mean cost is within this fraction of the full model's.
        Without labels, the one that agrees most with the full model.
    class_drop : float, optional
        Also certify that no class loses more than this against the full model. By default there is only a guard,
        which refuses a policy that demonstrably loses over half of a class. 1 turns that off.
    confidence : float
        The chance that the promise holds.
    cost : str, optional
        `time` or `macs`. By default, measured times where the trace has them.
    batch_size : int, optional
        How many samples will be served at once. It decides the times, and is the runtime's default for this policy.
        By default, the times are those of extraction's batches.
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
    if batch_size is not None and batch_size < 1:
        raise LayerlensError(f"The batch size must be at least 1, but it is {batch_size}.")
    if (timed := trace if cost == "macs" else timed_at(trace, batch_size)) is None:
        raise NotApplicable(
            f"This trace has no times for --batch-size {batch_size}. Measure them by running `layerlens extract` "
            "again with --overwrite, and plan on that run. Or pass --cost macs."
        )
    return replace(certify(timed, goal, cost, seed, class_drop), batch_size=batch_size and int(batch_size))


def certify(trace: Trace, goal: Goal, cost: str | None, seed: int, class_drop: float | None = None) -> Policy:
    """`plan`, also for a model that could not run the policy."""
    temperatures: tuple[float, ...] = ()
    if trace.is_fitted_on_cal:
        choosing = divide(*as_judged(trace, goal, class_drop), seed).choosing.places
        temperatures = trace.cached(
            ("refitted", choosing.tobytes()), lambda: refitted_temperatures(trace, trace.rows("cal")[choosing])
        )
    _, policy = certify_among([rescaled(trace, temperatures)], goal, cost, seed, class_drop)
    return replace(policy, temperatures=temperatures)


def certify_among(
    variants: Sequence[Trace], goal: Goal, cost: str | None, seed: int, class_drop: float | None = None
) -> tuple[int, Policy]:
    """Choose a variant of the model and a policy for it, under one certificate. Returns the variant's place.

    `variants` have the same samples and layers, and run from the exact model to the cheapest, such as in int8.
    The first says what is right, which samples are one draw, and what full model costs are a fraction of.
    """
    _require_plannable(variants, goal, cost, class_drop)
    exact, standard = as_judged(variants[0], goal, class_drop)
    division = divide(exact, standard, seed)

    def divided(trace: Trace) -> Variant:
        return Variant(trace, division, relative_to(exact, trace, cost))

    forms = [exact.cached(("plan", standard, seed, exact.costs_in(cost)), lambda: divided(exact))]
    forms += [divided(as_judged(other, goal, class_drop)[0]) for other in variants[1:]]
    exam, end = Exam.of(goal, class_drop, standard, division), len(exact.layers) - 1
    if not (len(division.choosing) or goal.is_relative or exam.class_drop):
        exam, end = exam.at_best_exit(forms[0].certifying)
    sequence = sequence_for(exam.goal, [form.chooser for form in forms], end, exam.class_drop is not None)
    preferred = by_preference(goal, list(passing(exam, sequence, forms)))

    guarded, lost = None, None
    if goal.kind == BUDGET:
        step = preferred[0].alone if preferred else _cut_within(goal, forms)
        if class_drop is None:
            lost = first_to_keep_classes([step], forms)[1]
    elif not preferred:
        raise _out_of_reach(goal, exam, sequence[0], forms[0].certifying)
    elif class_drop is None:
        step, guarded = _guarded(goal, (each.alone for each in preferred), forms, exact.classes)
    else:
        step = preferred[0].alone

    trial, chosen = forms[step.variant].certifying, variants[step.variant]
    gates = _gates(step.family, exact)
    exits = np.take(step.family.layers, trial.outcomes(step.family).taken[0])
    answers = trial.readings.prediction[exits, np.arange(len(exits))]
    too_small = exam.class_drop.too_small() if exam.class_drop else []
    return step.variant, Policy(
        goal=goal,
        gates=gates,
        cost_unit=trial.costs.unit,
        expected_cost=mean_cost(trial.costs, [gate.layer for gate in gates], exits, trial.key.sizes),
        samples=len(trial),
        bound_to=binding_of(variants[0]),
        full_model=full_model_words(variants[0]),
        standard=standard,
        seed=seed,
        class_drop=class_drop,
        disagreement_bound=disagreement_bound(answers != full_predictions(chosen, "cal")[division.certifying.places]),
        cal_samples=division.samples,
        draws=len(division.choosing) + len(division.certifying),
        guarded_class=None if guarded is None else exact.classes[guarded],
        lost_class=None if lost is None else exact.classes[lost],
        small_classes=tuple(exact.classes[label] for label in too_small),
    )


def as_judged(trace: Trace, goal: Goal, class_drop: float | None) -> tuple[Trace, str]:
    """The trace up to the full model, if the promise refers to that, and the standard that judges it."""
    standard = standard_for(trace, goal.kind)
    needs_full_model = goal.kind == MAX_DROP or standard != LABELS or class_drop not in (None, 1)
    return with_classifier(trace) if needs_full_model else trace, standard


def _require_plannable(variants: Sequence[Trace], goal: Goal, cost: str | None, class_drop: float | None) -> None:
    exact = variants[0]
    if warning := chance_warning(exact):
        raise NotCertified(warning, np.nan)
    require_choice("cost for this trace", cost or "macs", ("time", "macs") if exact.times else ("macs",))
    if class_drop is not None and not 0 <= class_drop <= 1:
        raise LayerlensError(f"--class-drop is a fraction between 0 and 1, but it is {class_drop}.")
    if class_drop not in (None, 1) and goal.kind == BUDGET:
        raise LayerlensError(
            "--budget already takes the most careful policy that fits, so --class-drop has nothing to choose. "
            "Give --class-drop with --accuracy, --agreement or --max-drop."
        )
    for other in variants[1:]:
        has_same_samples = np.array_equal(other.ids[other.rows("cal")], exact.ids[exact.rows("cal")])
        if not has_same_samples or other.layers != exact.layers:
            raise LayerlensError("The variants of a model must have the same layers and `cal` samples.")


def _gates(passed: Family, trace: Trace) -> tuple[Gate, ...]:
    """The same decisions with no needless head: none past an exit that all take, none before a plain cut."""
    thresholds = passed.thresholds[0, :-1]
    final = leading(thresholds > 0)
    # An exit that nobody takes only matters as evidence for a later gate.
    gated = [at for at in range(final) if np.isfinite(thresholds[at:final]).any()]
    layers = passed.layers
    early = [
        Gate(layers[at], trace.layers[layers[at]], float(thresholds[at]), tuple(passed.weights[at].tolist()))
        for at in gated
    ]
    return (*early, Gate(layers[final], trace.layers[layers[final]]))


def _guarded(
    goal: Goal, preferred: Iterable[Step], variants: Sequence[Variant], classes: Sequence[str]
) -> tuple[Step, int | None]:
    step, protected = first_to_keep_classes(preferred, variants)
    if step is None:
        assert protected is not None
        raise NotCertified(
            f"Every policy that reaches an accuracy of {goal.value:g} loses over half of what the full model gets "
            f"right in the class {classes[protected]!r}. To accept that, pass --class-drop 1.",
            np.nan,
        )
    return step, protected


def _out_of_reach(goal: Goal, exam: Exam, first: Step, trial: Trial) -> NotCertified:
    best = np.floor(exam.goal.lower_bound(trial.outcomes(first.family))[0] * 1000) / 1000
    return NotCertified(
        f"An accuracy of {goal.value:g} cannot be certified from {len(trial):,} independent calibration samples "
        f"at confidence {goal.confidence:g}. The highest that can is {best:g}.",
        best,
    )


def _cut_within(goal: Goal, variants: Sequence[Variant]) -> Step:
    """The most accurate plain cut within a budget. Its cost is known, and needs no test."""
    trial = variants[-1].certifying
    cuts = trial.costs.cuts()
    if cuts.min() > goal.value:
        best = np.ceil(cuts.min() * 1000) / 1000
        raise NotCertified(f"No exit fits a budget of {goal.value:g}. The lowest that can be met is {best:g}.", best)
    layer = int(np.where(cuts <= goal.value, trial.correct.mean(axis=1), -1).argmax())
    return Step(len(variants) - 1, plain_cut(layer))
