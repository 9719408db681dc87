"""The stops of the report's slider. Each is a certified policy, beside uncertified ones with the same aim."""

from dataclasses import dataclass

import pandas as pd

from layerlens.planning.goals import ACCURACY, BUDGET, MAX_DROP, SHARES
from layerlens.report.exits import certified_targets, plan_command, recommended, without_exits
from layerlens.report.results import Results
from layerlens.report.verdicts import UNITS, aimed_at, saving
from layerlens.report.wording import level, percent
from layerlens.tables.measures import has_values, measure_in

# The names say how each aims, since the papers' tables give the same policies the target as their threshold.
RIVALS = {
    "static": "Plain cut: every sample leaves at layer {setting:.0f}",
    "confidence": "Tuned threshold: leave at a confidence of {threshold:.2f}",
    "pcee": "PCEE: leave where samples as confident reached the target",
}


@dataclass(frozen=True)
class Outcome:
    """What a policy achieves on `test`. `bar` is its cost, as a fraction of the full model's."""

    name: str
    achieved: str
    is_miss: bool
    cost: str
    bar: float


@dataclass(frozen=True)
class Stop:
    """`command` makes the policy, and is None for the one that the run has. `outcomes` start with the certified one."""

    goal: str
    tick: str
    saving: str
    promise: str
    command: str | None
    outcomes: list[Outcome]


@dataclass(frozen=True)
class Slider:
    """`reference` says what the model achieves with no exits."""

    measure: str
    unit: str
    stops: list[Stop]
    start: int
    reference: str | None


def slider_for(results: Results) -> Slider | None:
    tables, rows = results.tables, certified_targets(results)
    own = tables["certified"].iloc[0] if "certified" in tables and not results.is_at_chance else None
    if not rows:
        return None
    measure, unit = measure_in(tables["targets"]), results.trace.costs.unit
    stops = {
        row["target"]: _stop(results, row, measure, saving(row["cost"], unit), plan_command(results, row))
        for row in rows
    }
    offered = recommended(results)
    start = (rows[-1] if offered is None else offered)["target"]
    if own is not None and has_values(tables["certified"], measure):
        # At the same target, the run's policy takes the place of the other, so that a target has one result.
        start = aimed_at(own, measure) or own[measure] + 1e-9
        saves = saving(own["planned_cost"], own["cost_unit"])
        if own["cost_unit"] != unit:
            saves += f" It runs {percent(own['cost'])} of its {UNITS[unit]}."
        stops[start] = _stop(results, own, measure, saves, None)
    places = sorted(stops)
    full = without_exits(results) if measure == ACCURACY else None
    reference = full and f"Without exits, {full[0]} has an accuracy of {percent(full[1])}."
    return Slider(measure, UNITS[unit], [stops[place] for place in places], places.index(start), reference)


def _stop(results: Results, row: pd.Series, measure: str, saves: str, command: str | None) -> Stop:
    target, targets = aimed_at(row, measure), results.tables["targets"]
    outcomes = [_outcome("Certified policy", row, measure, target)]
    if target is not None:
        rivals = targets[(targets["target"] - target).abs() < 1e-9].set_index("policy")
        outcomes += [
            _outcome(name.format(**rivals.loc[policy]), rivals.loc[policy], measure, target)
            for policy, name in RIVALS.items()
            if policy in rivals.index
        ]
    tick = "yours" if target is None else level(target)
    return Stop(_goal(row), tick, saves, row["promise"], command, outcomes)


def _goal(row: pd.Series) -> str:
    words = {MAX_DROP: "A drop of at most", BUDGET: "A cost of at most"}
    words |= {kind: f"{kind.capitalize()} of at least" for kind in SHARES}
    return f"{words[row['goal']]} {level(row['target'])}"


def _outcome(name: str, row: pd.Series, measure: str, target: float | None) -> Outcome:
    is_miss = target is not None and bool(row[measure] < target)
    return Outcome(name, percent(row[measure], target), is_miss, percent(row["cost"]), min(row["cost"], 1))
