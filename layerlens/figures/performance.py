"""Plots of how well each layer predicts: on clean data, on corrupted data, and during training."""

from typing import Any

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
    band,
    layer_axis,
    legend,
    legend_beside,
    looks,
    marker,
    percent,
    plot,
)


def _beside_confidence(layers: pd.DataFrame, ax: Axes, measure: str) -> None:
    band(ax, layers, measure, BLUE)
    label = f"{measure}, with its 95% interval"
    ax.plot(layers["layer"], layers[measure], marker=marker(layers), color=BLUE, label=label)
    ax.plot(layers["layer"], layers["confidence"], "--", color=ORANGE, label="mean confidence")
    layer_axis(ax, layers)
    percent(ax.yaxis)
    ax.set(ylabel=MEASURE_LABELS[measure], ylim=(0, 1.02))


@plot("layers")
def accuracy(layers: pd.DataFrame, ax: Axes, *, baseline: float | None = None) -> None:
    """Accuracy and mean confidence by layer. `baseline` is the accuracy of the full model."""
    _beside_confidence(layers, ax, "accuracy")
    if (layers["top5"] < 1).any():
        ax.plot(layers["layer"], layers["top5"], color=SKY, lw=1, label="true class in the top 5")
    if baseline is not None:
        ax.axhline(baseline, color=GREY, linestyle=":", label="the full model")
    legend(ax)


@plot("layers")
def agreement(layers: pd.DataFrame, ax: Axes) -> None:
    """Agreement with the full model, and mean confidence, by layer."""
    _beside_confidence(layers, ax, "agreement")
    legend(ax)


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
    legend(ax)


@plot("robustness")
def robustness(changes: pd.DataFrame, ax: Axes, metric: str = "accuracy") -> None:
    """How `accuracy` or `ece` changes by layer under each corruption. Bolder lines are more severe."""
    worst, styles = changes["severity"].max(), looks(changes["corruption"])
    for (kind, severity), rows in changes.groupby(["corruption", "severity"]):
        style: dict[str, Any] = styles[kind] | {"label": f"{kind} {severity}", "alpha": 0.25 + 0.75 * severity / worst}
        ax.plot(rows["layer"], 100 * rows[f"{metric}_change"], lw=0.6 + 1.4 * severity / worst, **style)
    ax.axhline(0, color=GREY, lw=0.8)
    layer_axis(ax, changes)
    ax.set_ylabel(f"Change in {metric.replace('ece', 'calibration error')}, in points")
    legend_beside(ax)
