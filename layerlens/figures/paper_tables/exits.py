"""Printed tables of exit policies."""

from dataclasses import replace

import pandas as pd

from layerlens.figures.catalogue import Tables
from layerlens.figures.digits import CHANGE, SHARE
from layerlens.figures.exit_policies import against_reference
from layerlens.figures.paper_tables.register import ACCURACY, MODEL, paper_table
from layerlens.figures.style import with_own
from layerlens.figures.typeset import Column, Printed, printed
from layerlens.tables.measures import has_values

POLICY = {"policy": Column("Policy"), "threshold": Column("Threshold", ".2f")}
COST = {"mean_layers": Column("Mean layers", ".1f"), "cost": Column("Cost", SHARE)}
COMPARED = ("pcee", "pcee-ws", "confidence", "laplace")
GATE_THRESHOLD = 0.95


@paper_table("exits", "Do the policies really differ?", "policy_differences")
def policy_differences(pairs: pd.DataFrame, _: Tables) -> Printed:
    """Each policy less one other, all at their cheapest setting that kept up with the last layer on the calibration
    split, with intervals from the same resamples."""
    measure = "accuracy" if has_values(pairs, "accuracy_difference") else "agreement"
    return printed(
        against_reference(pairs),
        policy=POLICY["policy"],
        against=Column("Against"),
        **{f"{name}_difference": Column(name.capitalize(), CHANGE, interval=True) for name in (measure, "cost")},
    )


@paper_table("exits", "A large model with exits against a small one", "equal_cost")
def large_against_small(pairs: pd.DataFrame, _: Tables) -> Printed:
    """The larger model with exits, at no more than the small model's cost, with thresholds and the chosen policy
    picked on the calibration split."""
    rows = pairs[pairs["chosen"] | pairs.index.isin(with_own(pairs, "policy", COMPARED[:2]).index)]
    rows = rows.assign(
        spent=rows["macs"] / rows["small_macs"],
        policy=rows["policy"] + rows["chosen"].map({True: ", chosen", False: ""}),
    )
    return printed(
        rows,
        small_model=Column("Small model"),
        small_accuracy=Column("Its accuracy", SHARE),
        model=Column("Large model"),
        policy=POLICY["policy"],
        **ACCURACY,
        spent=Column("Cost, of small", SHARE),
    )


def _full_model(policies: pd.DataFrame, tables: Tables) -> pd.DataFrame:
    """The last layer's row, with the model's own classifier in place of a last probe."""
    row = policies.query("policy == 'static'").tail(1).assign(policy="full model")
    if "baseline" in tables:
        row = row.assign(accuracy=tables["baseline"]["accuracy"].iloc[0])
    return row.assign(agreement=1.0)


@paper_table("papers", "Simple gates", "policies")
def gating(policies: pd.DataFrame, tables: Tables) -> Printed:
    """Leaving once three layers agree (stability), at a confidence of 0.95, or at both (hybrid), beside the full
    model."""
    gates = with_own(policies, "policy", ("stability", "confidence", "hybrid"))
    rows = [_full_model(policies, tables), gates[gates["threshold"].isna() | (gates["threshold"] == GATE_THRESHOLD)]]
    if "certified" in tables:
        rows.append(tables["certified"].assign(policy="certified", samples=policies["samples"].iloc[0]))
    frame = pd.concat(rows, ignore_index=True).drop(columns="target_met")
    shares = {"accuracy": Column("Accuracy", SHARE), "agreement": Column("Agreement", SHARE)}
    if "latency" in tables:
        timed = tables["latency"].astype({"threshold": float}).drop_duplicates(["policy", "threshold"])
        frame = frame.merge(timed[["policy", "threshold", "latency_mean_ms", "full_latency_mean_ms"]], how="left")
    if not has_values(frame, "latency_mean_ms"):
        return printed(frame, **POLICY, **shares, **COST)
    # Each policy was timed beside the full model, so their ratio holds even where the machine's speed drifted.
    frame["speedup"] = frame["full_latency_mean_ms"] / frame["latency_mean_ms"]
    frame.loc[0, ["latency_mean_ms", "speedup"]] = frame["full_latency_mean_ms"].median(), 1.0
    latency = {"latency_mean_ms": Column("Latency (ms)", ".1f"), "speedup": Column("Speed-up", ".1f")}
    note = "Latency is the mean for one sample at a time, and a dash marks a gate that was not timed."
    return replace(printed(frame, **POLICY, **shares, **COST, **latency), note=note)


def _at_targets(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """One model's rows at three targets up to its last layer's accuracy, at the best threshold, and for the oracle."""
    top = int(100 * rows.query("policy == 'static'")["accuracy"].iloc[-1])
    swept = with_own(rows, "policy", COMPARED).dropna(subset="target_met")
    best = swept.loc[swept.groupby("policy", sort=False)["accuracy"].idxmax()]
    aimed = swept[(100 * swept["threshold"]).round().isin([top - 6, top - 3, top])]
    aimed = aimed.sort_values("threshold", kind="stable")
    return [
        aimed.assign(target=aimed["threshold"].map("{:.0%}".format)),
        best.assign(target="best", target_met=None),
        rows.query("policy == 'oracle'"),
    ]


@paper_table("papers", "Policies at three targets", "policies", "accuracy")
def policies_at_targets(policies: pd.DataFrame, _: Tables) -> Printed:
    """Policies at three target accuracies, with misses marked, and at their best threshold, which is picked on the
    test split as in the PCEE paper."""
    models = [rows for _, rows in policies.groupby("model", sort=False)] if "model" in policies else [policies]
    frame = pd.concat([part.astype({"target_met": object}) for rows in models for part in _at_targets(rows)])
    frame["macs"] = frame["macs"] / 1e6 if frame["macs"].max() > 1e5 else None
    return printed(
        frame.drop(columns="macs_sd", errors="ignore"),
        model=MODEL["model"],
        target=Column("Target"),
        policy=POLICY["policy"],
        **ACCURACY,
        top5=Column("Top-5", SHARE),
        **COST,
        macs=Column("MACs (M)", ",.0f" if frame["macs"].min() >= 100 else ",.1f"),
    )


@paper_table("papers", "Policies at three targets, by model", "compare_policies")
def policies_by_model(policies: pd.DataFrame, tables: Tables) -> Printed:
    """Each model's policies at three target accuracies, with misses marked, and at the threshold that is best on the
    test split, as the mean and deviation over seeds."""
    return policies_at_targets(policies, tables)
