"""The tables that `layerlens figures` prints. A new one is one function here, with its caption as the docstring."""

import pandas as pd

from layerlens.figures.catalogue import Catalogue, Tables
from layerlens.figures.typeset import Printed, printed

PRINTED = Catalogue()
paper_table = PRINTED.entry

LAYER = {"layer": ("Layer", "d"), "name": ("Name", "s")}
MODEL = {"model": ("Model", "s"), "runs": ("Runs", "d")}
POLICY = {"policy": ("Policy", "s"), "threshold": ("Threshold", ".2f")}
ACCURACY = {"accuracy": ("Accuracy", ".2%")}
AGREEMENT = {"agreement": ("Agreement", ".2%")}
COST = {"mean_layers": ("Mean layers", ".2f"), "cost": ("Cost", ".1%")}
COMPARED = ("pcee", "pcee-ws", "confidence", "laplace")


@paper_table("layers")
def anchors(layers: pd.DataFrame, _: Tables) -> Printed:
    """Where the model is read, and the cost of leaving there as a share of the plain model's."""
    return printed(layers, **LAYER, shape=("Channels x positions", "s"), cost=("Cost", ".1%"))


@paper_table("compare_layers", "accuracy", name="accuracy_by_model")
@paper_table("layers", "accuracy")
def accuracy_by_layer(layers: pd.DataFrame, _: Tables) -> Printed:
    """Accuracy and expected calibration error at each layer, with a 95% interval or the deviation over seeds."""
    interval = {"accuracy_low": ("Low", ".2%"), "accuracy_high": ("High", ".2%")}
    return printed(layers, **MODEL, **LAYER, **ACCURACY, **interval, top5=("Top-5", ".2%"), ece=("ECE", ".2%"))


@paper_table("layers", "agreement")
def agreement_by_layer(layers: pd.DataFrame, _: Tables) -> Printed:
    """The share of samples that get the full model's prediction at each layer, with a 95% interval."""
    return printed(layers, **LAYER, **AGREEMENT, agreement_low=("Low", ".2%"), agreement_high=("High", ".2%"))


@paper_table("layers", "temperature")
def temperatures(layers: pd.DataFrame, _: Tables) -> Printed:
    """Temperature scaling, fitted on the calibration split."""
    errors = {"ece": ("ECE raw", ".2%"), "ece_scaled": ("ECE scaled", ".2%")}
    losses = {"nll": ("NLL raw", ".3f"), "nll_scaled": ("NLL scaled", ".3f")}
    return printed(layers, **LAYER, temperature=("T", ".3f"), **errors, **losses)


@paper_table("decision_summary")
def decision_depth(summary: pd.DataFrame, _: Tables) -> Printed:
    """The layer at which a prediction first stands for k + 1 layers."""
    spread = {"mean": ("Mean", ".2f"), "median": ("Median", ".1f"), "sd": ("SD", ".2f")}
    bands = {name: (name.capitalize(), ".1%") for name in ("early", "mid", "late")}
    return printed(summary, k=("k", "d"), **spread, never_stable=("Never stable", ".1%"), **bands)


@paper_table("decision_layers", "sbw")
def stable_but_wrong(layers: pd.DataFrame, _: Tables) -> Printed:
    """The share of wrong predictions among those that settle at each layer, for k = 2."""
    return printed(layers.query("k == 2"), **LAYER, count=("Samples", ",d"), sbw=("SBW", ".1%"))


@paper_table(
    "decision_layers",
    "ecsl_share",
    unlabelled="The share of samples with each decision layer (DL), for k = 2. The last layer includes never.",
)
def decision_distributions(layers: pd.DataFrame, _: Tables) -> Printed:
    """The share of samples with each ECSL, AWF and decision layer (DL), for k = 2. The last layer includes never."""
    shares = {"ecsl_share": ("ECSL", ".2%"), "awf_share": ("AWF", ".2%"), "share": ("DL", ".2%")}
    return printed(layers.query("k == 2"), **LAYER, **shares)


@paper_table("flip_summary")
def flip_statistics(summary: pd.DataFrame, _: Tables) -> Printed:
    """How predictions change with depth."""
    named = summary.assign(metric=summary["metric"].str.replace("_", " ").str.capitalize())
    return printed(named, metric=("Metric", "s"), mean=("Mean", ".2f"), median=("Median", ".1f"))


@paper_table("policies", "accuracy", unlabelled="Gates beside the full model. Latency is from `layerlens bench`.")
def gating(policies: pd.DataFrame, tables: Tables) -> Printed:
    """The timeline paper's gates beside the full model. Latency is the mean at batch size 1, from `layerlens bench`."""
    gates = policies.query("policy == 'stability' or (policy in ('confidence', 'hybrid') and threshold == 0.95)")
    rows = [policies.query("policy == 'static'").tail(1).assign(policy="full model"), gates]
    if "certified" in tables:
        rows.append(tables["certified"].assign(policy="certified"))
    frame = pd.concat(rows).drop(columns="target_met")
    if (timed := tables.get("latency")) is not None:
        timed = timed.astype({"threshold": float}).drop_duplicates(["policy", "threshold"])
        frame = frame.merge(timed[["policy", "threshold", "latency_mean_ms", "full_latency_mean_ms"]], how="left")
        frame.loc[0, "latency_mean_ms"] = timed["full_latency_mean_ms"].median()
    latency = {"latency_mean_ms": ("Latency (ms)", ".2f"), "full_latency_mean_ms": ("Full model beside it (ms)", ".2f")}
    return printed(frame, **POLICY, **ACCURACY, **AGREEMENT, **COST, **latency)


@paper_table("compare_policies", name="policies_by_model")
@paper_table("policies", "accuracy")
def policies_at_targets(policies: pd.DataFrame, _: Tables) -> Printed:
    """Policies at three targets up to the last layer's accuracy, and at their best threshold, which is picked on the
    test split as in the PCEE paper. Red accuracies miss their target."""
    parts = []
    for _name, rows in policies.groupby("model", sort=False) if "model" in policies else [("", policies)]:
        top = int(100 * rows.query("policy == 'static'")["accuracy"].iloc[-1])
        swept = rows[rows["policy"].isin(COMPARED)]
        best = swept.loc[swept.groupby("policy", sort=False)["accuracy"].idxmax()].assign(
            target="best", target_met=None
        )
        aimed = swept[(100 * swept["threshold"]).round().isin([top - 6, top - 3, top])].sort_values(
            "threshold", kind="stable"
        )
        parts += [aimed.assign(target=aimed["threshold"].map("{:.2f}".format)), best, rows.query("policy == 'oracle'")]
    frame = pd.concat([part.astype({"target_met": object}) for part in parts])
    frame["macs"] = frame["macs"] / 1e6 if frame["macs"].max() > 1e5 else None
    columns = {"target": ("Target", "s"), "policy": POLICY["policy"], **ACCURACY, "top5": ("Top-5", ".2%"), **COST}
    return printed(
        frame.drop(columns="macs_sd", errors="ignore"), model=MODEL["model"], **columns, macs=("MACs (M)", ",.2f")
    )


@paper_table("equal_cost")
def large_against_small(pairs: pd.DataFrame, _: Tables) -> Printed:
    """The larger model with exits, at no more than the full small model's cost. Thresholds come from the calibration
    split, as does the chosen policy."""
    rows = pairs[pairs["chosen"] | pairs["policy"].isin(COMPARED[:2])]
    rows = rows.assign(
        spent=rows["macs"] / rows["small_macs"],
        policy=rows["policy"] + rows["chosen"].map({True: ", chosen", False: ""}),
    )
    small = {"small_model": ("Small model", "s"), "small_accuracy": ("Its accuracy", ".2%")}
    return printed(
        rows, **small, model=("Large model", "s"), policy=POLICY["policy"], **ACCURACY, spent=("Cost, of small", ".1%")
    )


@paper_table("robustness")
def robustness(changes: pd.DataFrame, tables: Tables) -> Printed:
    """The last layer on corrupted images, and the mean decision layer for k = 2, against clean images."""
    rows = changes[changes["layer"] == changes["layer"].max()]
    if "robustness_decisions" in tables:
        rows = rows.merge(tables["robustness_decisions"].query("k == 2"))
    deltas = {"accuracy_change": ("Change in accuracy", "+.2%"), "ece_change": ("Change in ECE", "+.2%")}
    depth = {"decision_layer_change": ("Change in decision layer", "+.2f")}
    return printed(rows, corruption=("Corruption", "s"), severity=("Severity", "d"), **ACCURACY, **deltas, **depth)


@paper_table("anytime")
def anytime(methods: pd.DataFrame, _: Tables) -> Printed:
    """Anytime predictors at the last layer."""
    columns = {
        "overthinking": ("Overthinking", ".2%"),
        "largest_drop": ("Mean largest drop", ".3f"),
        "ece": ("ECE", ".2%"),
    }
    return printed(methods.drop_duplicates("method", keep="last"), method=("Method", "s"), **ACCURACY, **columns)


@paper_table("sets")
def coverage(methods: pd.DataFrame, _: Tables) -> Printed:
    """Prediction sets at the first and last layers: measured coverage beside the level asked for."""
    rows = methods[methods["layer"].isin([0, methods["layer"].max()])]
    columns = {"level": ("Asked", ".1%"), "coverage": ("Coverage", ".1%"), "size": ("Size", ".3f")}
    return printed(rows, method=("Method", "s"), **LAYER, **columns, consistency=("Consistency", ".1%"))
