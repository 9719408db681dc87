"""A certified policy in plain words."""

from collections.abc import Iterator, Mapping

import pandas as pd

from layerlens.planning.goals import ACCURACY, AGREEMENT, MAX_DROP, SHARES
from layerlens.planning.policy import COST_WORDS, Policy
from layerlens.report.text import grid
from layerlens.tables.measures import has_values, measure_in
from layerlens.trace import BaseTrace

# A saving smaller than this is not worth the trouble of exits.
WORTHWHILE = 0.05
CLASSES_NAMED = 3
ONE_SOURCE = (
    "`cal` was cut from the same data as the heads' training samples, and a model is surer on data that trained it, "
    "so the promise needs that data to have been new to the model."
)


def _to_match(row: pd.Series, measure: str) -> float:
    """What a plain cut must reach to be as good as the policy."""
    if row["goal"] == MAX_DROP:
        return (row["full_accuracy"] if measure == ACCURACY else 1) - row["target"]
    return row["target"] if row["goal"] in SHARES else row[measure]


def certificate(tables: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    """From the three `certified` tables."""
    row, exits = tables["certified"].iloc[0], tables["certified_exits"]
    unit, cost, measure = COST_WORDS[row["cost_unit"]], row["planned_cost"], measure_in(tables["certified"])
    yield row["promise"]
    if row.get("cal_from_one_source"):
        yield ONE_SOURCE
    if AGREEMENT in row:
        yield f"On `test`, agreement with {row['full_model']} is {row['agreement']:.1%}."
    if pd.notna(row["accuracy"]):
        full = f"{row['full_accuracy']:.1%} for {row.get('full_model', 'the last exit')}"
        yield f"On `test`, accuracy is {row['accuracy']:.1%}, against {full}."
    in_macs = f" and {row['cost']:.1%} of its MACs" if row["cost_unit"] == "seconds" else ""
    yield f"Planned on {unit}, it takes {cost:.1%} of the plain model's{in_macs}."
    if cost > 1 - WORTHWHILE:
        yield f"Exiting is not worth it for this goal: it saves less than {WORTHWHILE:.0%}."
    elif len(exits) == 1:
        yield f"A plain cut of the model at {exits['name'].iloc[0]} is as good as any exits, so that is the policy."
    elif row["cut_cost"] <= cost + WORTHWHILE / 2 and row[f"cut_{measure}"] >= _to_match(row, measure):
        cut = f"{measure} {row['cut_' + measure]:.1%} at {row['cut_cost']:.1%} of the cost"
        yield f"A plain cut at layer {row['cut_layer']:.0f} is as good for this goal, though not certified: {cut}."
    if "certified_classes" in tables:
        worst = (
            tables["certified_classes"].drop_duplicates("label").query("change < 0").nsmallest(CLASSES_NAMED, "change")
        )
        losses = [f"{name} {100 * change:+.1f}" for name, change in zip(worst["class"], worst["change"], strict=True)]
        yield f"The classes that lose most, in points: {', '.join(losses)}." if losses else "No class loses accuracy."


def describe_plan(tables: Mapping[str, pd.DataFrame]) -> str:
    formats = {"layer": ("layer", "d"), "name": ("name", "s"), "share": ("leave here", ".1%")}
    exits = tables["certified_exits"]
    return "\n".join([*certificate(tables), "", grid(exits, formats | _measured(exits))])


def describe_untested(policy: Policy, trace: BaseTrace) -> str:
    """For a run with no `test` samples."""
    return f"{policy!r}\n{ONE_SOURCE}" if trace.provenance.get("cal_from_one_source") else repr(policy)


def _measured(frame: pd.DataFrame) -> dict[str, tuple[str, str]]:
    return {name: (name, ".1%") for name in (AGREEMENT, ACCURACY) if has_values(frame, name)}
