"""A certified policy in plain words."""

from collections.abc import Iterator

import pandas as pd

from layerlens.planning.goals import ACCURACY, AGREEMENT, MAX_DROP, SHARES
from layerlens.planning.policy import COST_WORDS, Policy
from layerlens.report.noise import widened
from layerlens.report.results import Tables
from layerlens.report.text import grid, wrapped
from layerlens.report.wording import counted, in_words, percent, share, shares_in
from layerlens.tables.measures import has_values, measure_in
from layerlens.trace import BaseTrace

# A saving smaller than this is not worth the trouble of exits.
WORTHWHILE = 0.05
CLASSES_NAMED = 3
UNITS = COST_WORDS | {"MACs": "multiply-adds", "imported": "imported cost"}
ONE_SOURCE = (
    "The calibration samples were cut from the same data as the heads' training samples, and a model is surer on data "
    "that trained it, so the promise needs that data to have been new to the model."
)


def aimed_at(row: pd.Series, measure: str) -> float | None:
    """The target of a certified row, if it is a level of `measure`."""
    return row["target"] if row.get("goal", row.get("measure")) == measure else None


def saving(cost: float, unit: str) -> str:
    if cost > 1 - WORTHWHILE:
        return f"Exiting is not worth it for this goal: it takes {percent(cost)} of the full model's {UNITS[unit]}."
    return f"Exiting early saves {percent(1 - cost)} of the full model's {UNITS[unit]}."


def on_test(row: pd.Series) -> Iterator[str]:
    """What a row of `certified`, or a certified row of `targets`, achieves."""
    full, found = row.get("full_model", "the full model"), []
    for measure in sorted(shares_in(row), key=lambda name: name != row.get("measure")):
        value = share(row, measure, aimed_at(row, measure))
        if measure == AGREEMENT:
            found.append(f"agreement with {full} is {value}")
        else:
            against = f", against {percent(row['full_accuracy'])} for {full}" if "full_accuracy" in row else ""
            found.append(f"accuracy is {value}{against}")
    yield f"On the test samples, {'; '.join(found)}."
    measure = row.get("measure", ACCURACY)
    if (floor := _promised(row, measure)) is None or row[measure] >= floor:
        return
    if row["goal"] != MAX_DROP and row.get(f"{measure}_high", 1) < floor:
        yield "That is clearly short of the promise: check that calibration and test samples are of the same kind."
    else:
        yield "That is short of the promise, as one set of test samples can be by chance."


def _promised(row: pd.Series, measure: str) -> float | None:
    """The level of `measure` that the goal amounts to on `test`. A budget sets none."""
    if row["goal"] == MAX_DROP:
        return (row["full_accuracy"] if measure == ACCURACY else 1) - row["target"] - 1e-12
    return row["target"] if row["goal"] in SHARES else None


def _plain_cut(row: pd.Series, exits: pd.DataFrame, measure: str) -> Iterator[str]:
    cost, floor = row["planned_cost"], _promised(row, measure)
    if cost > 1 - WORTHWHILE:
        return
    if len(exits) == 1:
        yield f"The policy is a plain cut: every sample leaves at {exits['name'].iloc[0]}, and no gate is needed."
    elif row["cut_cost"] <= cost + WORTHWHILE / 2 and row[f"cut_{measure}"] >= (floor or row[measure]):
        yield (
            f"A plain cut, where all samples leave at layer {row['cut_layer']:.0f}, is as good for this goal, though "
            f"not certified: {measure} {percent(row['cut_' + measure])} at {percent(row['cut_cost'])} of the cost."
        )


def certificate(tables: Tables) -> Iterator[str]:
    """What the run's policy saves, promises and achieves, from the tables `certified` and `certified_exits`."""
    row = tables["certified"].iloc[0]
    yield saving(row["planned_cost"], row["cost_unit"])
    yield row["promise"]
    yield from on_test(row)
    if row["cost_unit"] == "seconds" and row["planned_cost"] <= 1 - WORTHWHILE:
        batches = f" The time is for batches of {row['batch_size']:.0f}." if pd.notna(row.get("batch_size")) else ""
        yield f"It runs {percent(row['cost'])} of the multiply-adds.{batches}"
    yield from _plain_cut(row, tables["certified_exits"], measure_in(tables["certified"]))
    if row.get("notes"):
        yield row["notes"]
    if row.get("cal_from_one_source"):
        yield ONE_SOURCE


def class_losses(tables: Tables) -> Iterator[str]:
    """Names the classes that lose more by exiting than chance explains, or else the one that loses most."""
    policy = tables["certified"].iloc[0] if "change_high" in tables.get("certified_classes", ()) else None
    if policy is None or policy["planned_cost"] > 1 - WORTHWHILE:
        return
    classes = tables["certified_classes"].drop_duplicates("label").sort_values("change", kind="stable")
    losing = classes[widened(classes, "change", "high") < min(policy[ACCURACY] - policy["full_accuracy"], 0)]
    if len(losing):
        yield f"Exiting costs some classes clearly more accuracy than others: {_losses(losing.head(CLASSES_NAMED))}."
    elif classes["change"].iloc[0] < 0:
        yield f"Exiting costs no class clearly more than the others; the largest loss is {_losses(classes.head(1))}."
    else:
        yield "Exiting costs no class any accuracy."


def _losses(classes: pd.DataFrame) -> str:
    return in_words(
        f"{-100 * row['change']:.1f} points in '{row['class']}' ({counted(row['samples'], 'sample')})"
        for _, row in classes.iterrows()
    )


def describe_plan(tables: Tables) -> str:
    """What `plan` prints."""
    verdict, promise, *details = certificate(tables)
    exits = tables["certified_exits"]
    formats = {"layer": ("layer", "d"), "name": ("exit", "s"), "share": ("leave here", ".1%")}
    formats |= {name: (f"their {name}", ".1%") for name in (ACCURACY, AGREEMENT) if has_values(exits, name)}
    details = [*details, *class_losses(tables), "Ranges in brackets are 95% intervals."]
    return "\n".join([*map(wrapped, (verdict, promise)), "", wrapped(" ".join(details)), "", grid(exits, formats)])


def describe_untested(policy: Policy, trace: BaseTrace) -> str:
    """What `plan` prints for a run with no `test` samples."""
    exits = in_words(gate.name for gate in policy.gates)
    details = [f"Samples leave at {exits}. The run has no test samples, so the saving is that on calibration samples."]
    details += [*policy.notes, *([ONE_SOURCE] if trace.provenance.get("cal_from_one_source") else [])]
    verdict = saving(policy.expected_cost, policy.cost_unit)
    return "\n".join([wrapped(verdict), wrapped(policy.promise), "", wrapped(" ".join(details))])
