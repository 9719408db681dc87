"""Plots of accuracy, agreement and calibration."""

from functools import partial

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from layerlens.figures.style import (
    BLUE,
    GREY,
    MEASURE_LABELS,
    ORANGE,
    SKY,
    layer_axis,
    legend_beside,
    look,
    percent,
    plot,
    rows_of_layer,
    short,
)

METRICS = {
    "ece": "Expected calibration error",
    "mce": "Maximum calibration error",
    "nll": "Negative log-likelihood",
    "brier": "Brier score",
}


@plot("layers")
def accuracy(layers: pd.DataFrame, ax: Axes, *, baseline: float | None = None) -> None:
    """Accuracy and mean confidence by layer. `baseline` is the accuracy of the model's own classifier."""
    ax.fill_between(layers["layer"], layers["accuracy_low"], layers["accuracy_high"], color=BLUE, alpha=0.2, lw=0)
    ax.plot(layers["layer"], layers["accuracy"], "o-", color=BLUE, label="top-1, with its 95% interval")
    if (layers["top5"] < 1).any():
        ax.plot(layers["layer"], layers["top5"], "s-", color=SKY, label="top-5")
    ax.plot(layers["layer"], layers["confidence"], "^--", color=ORANGE, label="mean confidence")
    if baseline is not None:
        ax.axhline(baseline, color=GREY, linestyle=":", label="the model's own classifier")
    layer_axis(ax, layers)
    percent(ax.yaxis)
    ax.set(ylabel="Accuracy", ylim=(0, 1.02))
    ax.legend()


@plot("layers")
def agreement(layers: pd.DataFrame, ax: Axes) -> None:
    """Agreement with the full model, and mean confidence, by layer."""
    ax.fill_between(layers["layer"], layers["agreement_low"], layers["agreement_high"], color=BLUE, alpha=0.2, lw=0)
    ax.plot(layers["layer"], layers["agreement"], "o-", color=BLUE, label="agreement, with its 95% interval")
    ax.plot(layers["layer"], layers["confidence"], "^--", color=ORANGE, label="mean confidence")
    layer_axis(ax, layers)
    percent(ax.yaxis)
    ax.set(ylabel=MEASURE_LABELS["agreement"], ylim=(0, 1.02))
    ax.legend()


@plot("layers")
def scaling(layers: pd.DataFrame, ax: Axes, metric: str = "ece") -> None:
    """`ece`, `mce`, `nll` or `brier` by layer, before and after temperature scaling."""
    for offset, column, colour, label in ((-0.2, metric, SKY, "raw"), (0.2, f"{metric}_scaled", BLUE, "scaled")):
        ax.bar(
            layers["layer"] + offset,
            layers[column].where(layers[column] < float("inf")),
            0.4,
            color=colour,
            label=label,
        )
    layer_axis(ax, layers)
    if metric in ("ece", "mce"):
        percent(ax.yaxis)
    ax.set_ylabel(METRICS[metric])
    ax.margins(y=0.15)
    ax.legend(ncols=2, loc="upper right")


@plot("reliability")
def reliability(bins: pd.DataFrame, ax: Axes, layer: int | str = -1) -> None:
    """One layer's reliability diagram, with the count of samples above each bin."""
    rows = rows_of_layer(bins, layer)
    filled = rows[rows["count"] > 0]
    left, width = filled["lower"], filled["upper"] - filled["lower"]
    gap = filled["confidence"] - filled["accuracy"]
    bar = partial(ax.bar, left, width=width, align="edge", edgecolor="white", linewidth=0.4)
    bar(filled["accuracy"], color=BLUE, label="accuracy")
    bar(gap.clip(upper=0), bottom=filled["accuracy"], color=SKY, label="accuracy above the confidence")
    bar(gap.clip(lower=0), bottom=filled["accuracy"], color=ORANGE, label="confidence above the accuracy")
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", lw=0.8)
    for centre, count in zip(left + width / 2, filled["count"], strict=True):
        ax.text(centre, 1.025, f"{count:,}", rotation=90, ha="center", va="bottom", size=6, color="#444444")
    ax.set(xlim=(0, 1), ylim=(0, 1.22), xlabel="Confidence", ylabel="Accuracy", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    ax.set_title(f"{short(rows['name'].iloc[0])}: ECE {rows['ece'].iloc[0]:.1%}", parse_math=False)
    ax.spines["left"].set_bounds(0, 1)
    ax.grid(False)


@plot("training")
def training(history: pd.DataFrame, ax: Axes) -> None:
    """Held-out error by epoch at every exit, and the last exit's training error."""
    last = history["layer"].max()
    for layer, rows in history.groupby("layer"):
        label = {0: "held-out, first exit", last: "held-out, last exit"}.get(layer)
        ax.plot(
            rows["epoch"],
            rows["test_error"],
            ".-",
            color=colormaps["Blues"](0.35 + 0.6 * layer / max(last, 1)),
            label=label,
        )
    ax.plot(rows["epoch"], rows["train_error"], ".--", color=ORANGE, label="training, last exit")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    percent(ax.yaxis)
    ax.set(xlabel="Epoch", ylabel="Error", ylim=(0, None))
    ax.legend()


@plot("robustness")
def robustness(changes: pd.DataFrame, ax: Axes, metric: str = "accuracy") -> None:
    """How `accuracy` or `ece` changes by layer under each corruption. Bolder lines are more severe."""
    worst = changes["severity"].max()
    for (kind, severity), rows in changes.groupby(["corruption", "severity"]):
        style = look(kind)
        style.update(label=f"{kind} {severity}", alpha=0.25 + 0.75 * severity / worst)
        ax.plot(rows["layer"], 100 * rows[f"{metric}_change"], lw=0.6 + 1.4 * severity / worst, **style)
    ax.axhline(0, color=GREY, lw=0.8)
    layer_axis(ax, changes)
    ax.set_ylabel(f"Change in {metric.replace('ece', 'ECE')}, in points")
    legend_beside(ax)
