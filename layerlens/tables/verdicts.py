"""A certified policy and a benchmark in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from layerlens.planning.goals import ACCURACY, MAX_DROP
from layerlens.planning.policy import COST_WORDS
from layerlens.tables.text import grid
from layerlens.trace.full_model import LAST_PROBE

# A saving smaller than this is not worth the trouble of exits.
WORTHWHILE = 0.05
CLASSES_NAMED = 3


def _accuracy_to_match(row: pd.Series) -> float:
    return {ACCURACY: row["target"], MAX_DROP: row["full_accuracy"] - row["target"]}.get(row["goal"], row["accuracy"])


def certificate(tables: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    """From the three `certified` tables."""
    row, exits = tables["certified"].iloc[0], tables["certified_exits"]
    unit, cost = COST_WORDS[row["cost_unit"]], row["planned_cost"]
    yield row["promise"]
    if pd.notna(row["accuracy"]):
        full = f"{row['full_accuracy']:.1%} for {row.get('full_model', 'the last exit')}"
        yield f"On `test`, accuracy is {row['accuracy']:.1%}, against {full}."
    in_macs = f" and {row['cost']:.1%} of its MACs" if row["cost_unit"] == "seconds" else ""
    yield f"Planned on {unit}, it takes {cost:.1%} of the plain model's{in_macs}."
    if cost > 1 - WORTHWHILE:
        yield f"Exiting is not worth it for this goal: it saves less than {WORTHWHILE:.0%}."
    elif len(exits) == 1:
        yield f"A plain cut of the model at {exits['name'].iloc[0]} is as good as any exits, so that is the policy."
    elif row["cut_cost"] <= cost + WORTHWHILE / 2 and row["cut_accuracy"] >= _accuracy_to_match(row):
        cut = f"accuracy {row['cut_accuracy']:.1%} at {row['cut_cost']:.1%} of the cost"
        yield f"A plain cut at layer {row['cut_layer']:.0f} is as good for this goal, though not certified: {cut}."
    if "certified_classes" in tables:
        worst = (
            tables["certified_classes"].drop_duplicates("label").query("change < 0").nsmallest(CLASSES_NAMED, "change")
        )
        losses = [f"{name} {100 * change:+.1f}" for name, change in zip(worst["class"], worst["change"], strict=True)]
        yield f"The classes that lose most, in points: {', '.join(losses)}." if losses else "No class loses accuracy."


def describe_plan(tables: Mapping[str, pd.DataFrame]) -> str:
    formats = {
        "layer": ("layer", "d"),
        "name": ("name", "s"),
        "share": ("leave here", ".1%"),
        "accuracy": ("accuracy", ".1%"),
    }
    return "\n".join([*certificate(tables), "", grid(tables["certified_exits"], formats)])


def describe_bench(result: Mapping[str, Any]) -> str:
    full = "full model, to the last probe" if result["full_model"] == LAST_PROBE else "full model"
    names = {"": result["policy"], "full_": full, "cut_": f"plain cut at layer {result['cut_layer']}"}
    formats = {"accuracy": ("accuracy", ".1%"), "throughput": ("samples/s", ",.1f")}
    formats |= {f"latency_{name}_ms": (f"{name} ms", ".2f") for name in ("mean", "median", "p95")}
    rows = [
        {"model": name} | {key: result[prefix + key] for key in formats}
        for prefix, name in names.items()
        if prefix + "accuracy" in result
    ]
    return (
        f"{grid(pd.DataFrame(rows), {'model': ('', 's')} | formats)}\n\n"
        f"In batches of {result['batch_size']}: {result['speedup']:.2f} times the full model's throughput "
        f"({result['predicted_speedup']:.2f} predicted).\n"
        f"One sample at a time, as in the ms columns: {result['latency_speedup']:.2f} times as fast on average.\n"
        f"Measured on {result['samples']:,} samples, on {result['device']}, without decoding."
    )
