"""For a caller that makes variants of a model, such as in int8: choosing one, and checking what was built from it."""

from dataclasses import replace

import numpy as np

from layerlens.errors import LayerlensError
from layerlens.planning.certify import as_judged
from layerlens.planning.division import Chooser, divide, relative_to
from layerlens.planning.exam import Exam
from layerlens.planning.goals import Goal
from layerlens.planning.outcomes import Outcomes
from layerlens.planning.policy import Policy
from layerlens.planning.scoring import exit_costs
from layerlens.planning.sequence import forecast
from layerlens.trace import Trace


def choosing_rows(trace: Trace, goal: Goal, seed: int) -> np.ndarray:
    """The trace's rows that may guide any choice, since they never certify. A small `cal` split has none.

    They follow from the ids, the labels and `trace.units()`, so variants must have the same.
    """
    trace, standard = as_judged(trace, goal, None)
    return np.sort(trace.rows("cal")[divide(trace, standard, seed).choosing.places])


def forecast_cost(exact: Trace, variant: Trace, goal: Goal, cost: str | None, seed: int) -> float:
    """The cost per sample, in the unit of the costs, that `variant` should certify. Infinite if it should fail.

    Only the `choosing_rows` of `exact` are read from it, by their ids, so it need hold no others.
    """
    exact, standard = as_judged(exact, goal, None)
    variant, division = as_judged(variant, goal, None)[0], divide(exact, standard, seed)
    if not len(division.choosing):
        return np.inf
    place_of = {name: place for place, name in enumerate(variant.ids[variant.rows("cal")].tolist())}
    ids = exact.ids[exact.rows("cal")[division.choosing.places]].tolist()
    if not place_of.keys() >= set(ids):
        raise LayerlensError("The variant lacks some of the `cal` samples that choose.")
    choosing = replace(division.choosing, places=np.array([place_of[name] for name in ids]))
    costs = relative_to(exact, variant, cost)
    chooser = Chooser(choosing.on(variant, costs), len(division.certifying))
    return forecast(Exam.of(goal, None, standard, division).goal, chooser, is_exact=variant is exact) * costs.plain


def passes_again(policy: Policy, trace: Trace, prediction: np.ndarray, layer: np.ndarray) -> bool:
    """Whether these answers pass the test that certified `policy`.

    Parameters
    ----------
    policy : Policy
        From `certify_among`.
    trace : Trace
        The exact variant, whose labels or full model say what is right.
    prediction, layer : array of shape (`cal` samples,)
        Each sample's answer, and the layer that it left at.
    """
    trace, standard = as_judged(trace, policy.goal, policy.class_drop)
    if not np.shape(prediction) == np.shape(layer) == trace.rows("cal").shape:
        raise LayerlensError(f"There must be one answer for each of the {len(trace.rows('cal')):,} `cal` samples.")
    if not np.isin(layer, policy.layers).all():
        return False
    division = divide(trace, standard, policy.seed)
    places, key = division.certifying.places, division.certifying.key
    outcomes = Outcomes(
        taken=np.searchsorted(policy.layers, layer[places])[None],
        right=(prediction[places] == key.answers)[None],
        prices=exit_costs(trace.costs_in(policy.cost_unit), policy.layers),
        key=key,
    )
    runs_to_the_end = policy.layers == (len(trace.layers) - 1,)
    is_full_model = runs_to_the_end and np.array_equal(prediction, trace.readings("cal").prediction[-1])
    return bool(Exam.of(policy.goal, policy.class_drop, standard, division).passes(outcomes, is_full_model)[0])
