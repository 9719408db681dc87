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


@paper_table("papers", "Where the model is read", "layers")
def anchors(layers: pd.DataFrame, _: Tables) -> Printed:
    """The layers that are read, and the cost of leaving at each as a share of the full model's."""
    return printed(layers, **LAYER, shape=("Channels x positions", "s"), cost=("Cost", ".1%"))


@paper_table("decisions", "Accuracy at each layer", "layers", "accuracy")
def accuracy_by_layer(layers: pd.DataFrame, _: Tables) -> Printed:
    """Accuracy with its 95% interval, and expected calibration error (ECE), at each layer."""
    interval = {"accuracy_low": ("Low", ".2%"), "accuracy_high": ("High", ".2%")}
    return printed(layers, **MODEL, **LAYER, **ACCURACY, **interval, top5=("Top-5", ".2%"), ece=("ECE", ".2%"))


@paper_table("decisions", "Accuracy of each model", "compare_layers", "accuracy")
def accuracy_by_model(layers: pd.DataFrame, tables: Tables) -> Printed:
    """Accuracy and expected calibration error (ECE) at each layer, as the mean and deviation over seeds."""
    return accuracy_by_layer(layers, tables)


@paper_table("decisions", "Agreement at each layer", "layers", "agreement")
def agreement_by_layer(layers: pd.DataFrame, _: Tables) -> Printed:
    """The share of samples that get the full model's prediction at each layer, with its 95% interval."""
    return printed(layers, **LAYER, **AGREEMENT, agreement_low=("Low", ".2%"), agreement_high=("High", ".2%"))


@paper_table("papers", "Temperatures", "layers", "temperature")
def temperatures(layers: pd.DataFrame, _: Tables) -> Printed:
    """Each layer's temperature (T), fitted on the calibration split, with the expected calibration error (ECE) and
    negative log-likelihood (NLL) before and after."""
    errors = {"ece": ("ECE raw", ".2%"), "ece_scaled": ("ECE scaled", ".2%")}
    losses = {"nll": ("NLL raw", ".3f"), "nll_scaled": ("NLL scaled", ".3f")}
    return printed(layers, **LAYER, temperature=("T", ".3f"), **errors, **losses)


@paper_table("papers", "Depth of decisions", "decision_summary")
def decision_depth(summary: pd.DataFrame, _: Tables) -> Printed:
    """The layer, counted from 0, at which a prediction first stands for k + 1 layers."""
    spread = {"mean": ("Mean", ".2f"), "median": ("Median", ".1f"), "sd": ("SD", ".2f")}
    bands = {name: (name.capitalize(), ".1%") for name in ("early", "mid", "late")}
    return printed(summary, k=("k", "d"), **spread, never_stable=("Never stable", ".1%"), **bands)


@paper_table("papers", "Stable but wrong", "decision_layers", "sbw")
def stable_but_wrong(layers: pd.DataFrame, _: Tables) -> Printed:
    """The share of wrong predictions (SBW) among those that settle at each layer, by standing for three."""
    return printed(layers.query("k == 2"), **LAYER, count=("Samples", ",d"), sbw=("SBW", ".1%"))


@paper_table(
    "papers",
    "Distribution of decisions",
    "decision_layers",
    "ecsl_share",
    unlabelled="The share of samples that settle at each layer (DL), by keeping one prediction for three layers.",
)
def decision_distributions(layers: pd.DataFrame, _: Tables) -> Printed:
    """The share of samples that settle at each layer (DL), first settle on the true class there (ECSL), or settle
    there while no layer is right (AWF)."""
    shares = {"ecsl_share": ("ECSL", ".2%"), "awf_share": ("AWF", ".2%"), "share": ("DL", ".2%")}
    return printed(layers.query("k == 2"), **LAYER, **shares)


@paper_table("papers", "Changes of prediction", "flip_summary")
def flip_statistics(summary: pd.DataFrame, _: Tables) -> Printed:
    """How predictions change from layer to layer."""
    named = summary.assign(metric=summary["metric"].str.replace("_", " ").str.capitalize())
    return printed(named, metric=("Metric", "s"), mean=("Mean", ".2f"), median=("Median", ".1f"))


@paper_table("papers", "Simple gates", "policies")
def gating(policies: pd.DataFrame, tables: Tables) -> Printed:
    """Leaving once three layers agree (stability), at a confidence of 0.95, or at both (hybrid), beside the full
    model."""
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


@paper_table("papers", "Policies at three targets", "policies", "accuracy")
def policies_at_targets(policies: pd.DataFrame, _: Tables) -> Printed:
    """Policies at three target accuracies, with misses marked, and at their best threshold, which is picked on the
    test split as in the PCEE paper."""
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


@paper_table("papers", "Policies at three targets, by model", "compare_policies")
def policies_by_model(policies: pd.DataFrame, tables: Tables) -> Printed:
    """Each model's policies at three target accuracies, with misses marked, and at the threshold that is best on the
    test split, as the mean and deviation over seeds."""
    return policies_at_targets(policies, tables)


@paper_table("exits", "A large model with exits against a small one", "equal_cost")
def large_against_small(pairs: pd.DataFrame, _: Tables) -> Printed:
    """The larger model with exits, at no more than the small model's cost, with thresholds and the chosen policy
    picked on the calibration split."""
    rows = pairs[pairs["chosen"] | pairs["policy"].isin(COMPARED[:2])]
    rows = rows.assign(
        spent=rows["macs"] / rows["small_macs"],
        policy=rows["policy"] + rows["chosen"].map({True: ", chosen", False: ""}),
    )
    small = {"small_model": ("Small model", "s"), "small_accuracy": ("Its accuracy", ".2%")}
    return printed(
        rows, **small, model=("Large model", "s"), policy=POLICY["policy"], **ACCURACY, spent=("Cost, of small", ".1%")
    )


@paper_table("calibration", "Corrupted images", "robustness")
def robustness(changes: pd.DataFrame, tables: Tables) -> Printed:
    """The last layer on corrupted images, and the mean layer at which predictions settle, against clean images."""
    rows = changes[changes["layer"] == changes["layer"].max()]
    if "robustness_decisions" in tables:
        rows = rows.merge(tables["robustness_decisions"].query("k == 2"))
    deltas = {"accuracy_change": ("Change in accuracy", "+.2%"), "ece_change": ("Change in ECE", "+.2%")}
    depth = {"decision_layer_change": ("Change in decision layer", "+.2f")}
    return printed(rows, corruption=("Corruption", "s"), severity=("Severity", "d"), **ACCURACY, **deltas, **depth)


@paper_table("papers", "Anytime prediction", "anytime")
def anytime(methods: pd.DataFrame, _: Tables) -> Printed:
    """Each way of answering at the last layer, where overthinking is the share of samples that it has wrong and an
    earlier exit had right."""
    columns = {
        "overthinking": ("Overthinking", ".2%"),
        "largest_drop": ("Mean largest drop", ".3f"),
        "ece": ("ECE", ".2%"),
    }
    return printed(methods.drop_duplicates("method", keep="last"), method=("Method", "s"), **ACCURACY, **columns)


@paper_table("papers", "Coverage of prediction sets", "sets")
def coverage(methods: pd.DataFrame, _: Tables) -> Printed:
    """How often each method's set holds the true answer (coverage) at the first and last layers, beside the level
    asked for."""
    rows = methods[methods["layer"].isin([0, methods["layer"].max()])]
    columns = {"level": ("Asked", ".1%"), "coverage": ("Coverage", ".1%"), "size": ("Size", ".3f")}
    return printed(rows, method=("Method", "s"), **LAYER, **columns, consistency=("Consistency", ".1%"))
