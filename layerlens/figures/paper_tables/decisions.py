"""Printed tables of accuracy by layer, and of where predictions settle."""

import pandas as pd

from layerlens.figures.catalogue import Tables
from layerlens.figures.digits import GAP, SHARE
from layerlens.figures.paper_tables.register import ACCURACY, AGREEMENT, LAYER, MODEL, SAMPLES, paper_table
from layerlens.figures.typeset import Column, Printed, printed

FLIP_NAMES = {
    "flips": "Changes of prediction",
    "first_flip": "Layer of the first change",
    "max_run": "Longest run, in layers",
    "earliest_final": "First layer with the final prediction",
    "earliest_correct": "First layer that is right",
}


def _ending_in_never(layers: pd.DataFrame) -> pd.DataFrame:
    """The rows for k = 2. The paper keeps the samples that never settle at the last layer, where none can settle."""
    rows = layers[layers["k"] == 2].astype({"layer": object})
    is_last = rows["layer"] == rows["layer"].max()
    return rows.assign(layer=rows["layer"].mask(is_last), name=rows["name"].mask(is_last, "never"))


@paper_table("decisions", "Accuracy at each layer", "layers", "accuracy")
def accuracy_by_layer(layers: pd.DataFrame, _: Tables) -> Printed:
    """Accuracy and expected calibration error (ECE) at each layer."""
    # With five classes or fewer, the top five are always right.
    layers = layers.drop(columns="top5") if (layers["top5"] == 1).all() else layers
    return printed(layers, **MODEL, **LAYER, **ACCURACY, top5=Column("Top-5", SHARE), ece=Column("ECE", GAP))


@paper_table("decisions", "Accuracy of each model", "compare_layers", "accuracy")
def accuracy_by_model(layers: pd.DataFrame, tables: Tables) -> Printed:
    """Accuracy and expected calibration error (ECE) at each layer, as the mean and deviation over seeds."""
    return accuracy_by_layer(layers, tables)


@paper_table("decisions", "Agreement at each layer", "layers", "agreement")
def agreement_by_layer(layers: pd.DataFrame, _: Tables) -> Printed:
    """The share of samples that get the full model's prediction at each layer."""
    return printed(layers, **LAYER, **AGREEMENT)


@paper_table("papers", "Where the model is read", "layers")
def anchors(layers: pd.DataFrame, _: Tables) -> Printed:
    """The layers that are read, and the cost of leaving at each as a share of the full model's."""
    return printed(layers, **LAYER, shape=Column("Channels x positions"), cost=Column("Cost", ".1%"))


@paper_table("papers", "Depth of decisions", "decision_summary")
def decision_depth(summary: pd.DataFrame, _: Tables) -> Printed:
    """The layer, counted from 0, at which a prediction first stands for k + 1 layers, and the shares that do so
    early, midway, late and never, where the mean, median and deviation count never as the last layer."""
    rows = summary.assign(late=(summary["late"] - summary["never_stable"]).clip(0))
    return printed(
        rows,
        k=Column("k", "d"),
        mean=Column("Mean", ".1f"),
        median=Column("Median", ".1f"),
        sd=Column("SD", ".1f"),
        **{name: Column(name.capitalize(), SHARE) for name in ("early", "mid", "late")},
        never_stable=Column("Never", SHARE),
    )


@paper_table("papers", "Stable but wrong", "decision_layers", "sbw")
def stable_but_wrong(layers: pd.DataFrame, tables: Tables) -> Printed:
    """The share of wrong predictions (SBW) among those that settle at each layer, the first of three in a row that
    give them, and among those that never do."""
    rows = _ending_in_never(layers)
    rows["samples"] = rows["count"]
    if "settled_wrong_low" in rows and "decision_summary" in tables:
        never = tables["decision_summary"].query("k == 2").iloc[0]
        for end in ("low", "high"):
            rows[f"sbw_{end}"] = [*rows[f"settled_wrong_{end}"].iloc[:-1], never[f"never_wrong_{end}"]]
    return printed(rows, **LAYER, **SAMPLES, sbw=Column("SBW", SHARE, interval=True))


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
    shares = {"ecsl_share": Column("ECSL", SHARE), "awf_share": Column("AWF", SHARE), "share": Column("DL", SHARE)}
    return printed(_ending_in_never(layers), **LAYER, **shares)


@paper_table("papers", "Changes of prediction", "flip_summary")
def flip_statistics(summary: pd.DataFrame, _: Tables) -> Printed:
    """How predictions change from layer to layer, where what never happens counts as happening at the last."""
    named = summary.assign(metric=summary["metric"].replace(FLIP_NAMES))
    return printed(named, metric=Column("Metric"), mean=Column("Mean", ".1f"), median=Column("Median", ".1f"))
