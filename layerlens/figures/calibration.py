"""Plots of calibration: whether a prediction made with a confidence of 80% is right 80% of the time."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from layerlens.errors import require_choice
from layerlens.figures.names import short
from layerlens.figures.style import (
    BLACK,
    BLUE,
    GREY,
    LIGHT_GREY,
    SKY,
    band,
    bars,
    dots,
    layer_axis,
    legend,
    legend_above,
    legend_beside,
    looks,
    marker,
    name_rows,
    percent,
    plot,
    rows_of_layer,
)
from layerlens.tables.measures import has_values

METRICS = {
    "ece": "Expected calibration error (ECE)",
    "ece_debiased": "Debiased ECE",
    "ece_smooth": "Smooth ECE",
    "ece_classwise": "Class-wise ECE",
    "mce": "Maximum calibration error",
    "nll": "Log loss (NLL)",
    "nll_change": "Change in log loss (NLL)",
    "brier": "Brier score",
}
NOISE: dict[str, Any] = {"color": "#DDE8D0", "linewidth": 0, "zorder": 0.8, "label": "noise floor"}


def _metric_axis(ax: Axes, metric: str) -> None:
    if metric.startswith(("ece", "mce")):
        percent(ax.yaxis)
    ax.set(ylabel=METRICS[metric], ylim=(None if metric == "nll_change" else 0, None))


@plot("layers")
def scaling(layers: pd.DataFrame, ax: Axes, metric: str = "ece") -> None:
    """`ece`, `mce`, `nll` or `brier` by layer, before and after temperature scaling."""
    require_choice("metric", metric, ("ece", "mce", "nll", "brier"))
    bars(ax, layers["layer"] - 0.2, layers[metric], width=0.4, color=SKY, label="as it is")
    bars(ax, layers["layer"] + 0.2, layers[f"{metric}_scaled"], width=0.4, color=BLUE, label="with a temperature")
    layer_axis(ax, layers)
    _metric_axis(ax, metric)
    legend_above(ax)


@plot("reliability")
def reliability(bins: pd.DataFrame, ax: Axes, layer: int | str = -1) -> None:
    """One layer's reliability diagram: accuracy against confidence, above the share of samples in each bin."""
    rows = rows_of_layer(bins, layer)
    filled = rows[rows["count"] > 0]
    width, share = filled["upper"] - filled["lower"], filled["count"] / filled["count"].sum()
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", lw=0.9, label="perfectly calibrated")
    ax.plot(
        filled["confidence"], filled["accuracy"], "o-", color=BLUE, clip_on=False, label="accuracy, with its 95% band"
    )
    band(ax, filled, "accuracy", BLUE, x="confidence")
    middle = filled["lower"] + width / 2
    bars(
        ax, middle, share, width=np.maximum(0.9 * width, 0.004), color=LIGHT_GREY, zorder=0.9, label="share of samples"
    )
    percent(ax.xaxis, ax.yaxis, most=2)
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence", ylabel="Accuracy")
    ax.set_title(f"{short(rows['name'].iloc[0])}: ECE {rows['ece'].iloc[0]:.1%}", parse_math=False)
    legend(ax, loc="upper left")


@plot("layers")
def calibration_error(layers: pd.DataFrame, ax: Axes) -> None:
    """The ECE of each layer with its interval, over the noise floor, and what temperature scaling leaves of it."""
    ax.plot(layers["layer"], layers["ece"], marker=marker(layers), color=BLACK, label="as it is")
    band(ax, layers, "ece", BLACK)
    if has_values(layers, "ece_scaled"):
        ax.plot(layers["layer"], layers["ece_scaled"], marker=marker(layers), color=BLUE, label="with a temperature")
    _shade_noise(ax, layers)
    layer_axis(ax, layers)
    _metric_axis(ax, "ece")
    legend_above(ax)


def _shade_noise(ax: Axes, layers: pd.DataFrame) -> None:
    ax.fill_between(layers["layer"], 0, layers["ece_floor"], **NOISE)


@plot("calibration")
def calibrators_by_layer(study: pd.DataFrame, ax: Axes, metric: str = "ece") -> None:
    """A measure of calibration at each layer, as it is and after each calibrator."""
    require_choice("metric", metric, [name for name in METRICS if name in study])
    styles = looks(study["calibrator"])
    for name, rows in study.groupby("calibrator", sort=False):
        ax.plot(rows["layer"], rows[metric], marker=marker(rows), **styles[name])
    if metric == "ece":
        # Each calibrator has a floor of its own, and the highest is shaded, so that noise never looks like a finding.
        _shade_noise(ax, study.groupby("layer", as_index=False)["ece_floor"].max())
    layer_axis(ax, study)
    _metric_axis(ax, metric)
    legend_beside(ax)


@plot("calibration")
def calibrators(study: pd.DataFrame, ax: Axes, metric: str = "ece", layer: int | str = -1) -> None:
    """The calibrators side by side at one layer, with 95% intervals. `nll_change` is against no calibrator."""
    require_choice("metric", metric, [name for name in METRICS if name in study])
    rows, styles = rows_of_layer(study, layer), looks(study["calibrator"])
    places = name_rows(ax, [styles[name]["label"] for name in rows["calibrator"]])
    dots(ax, rows, metric, places, [styles[name]["color"] for name in rows["calibrator"]])
    ax.set_xlabel(METRICS[metric])
    if metric == "nll_change":
        ax.axvline(0, color=BLACK, lw=0.8)
    if metric.startswith("ece"):
        ece_axis(ax, rows if metric == "ece" else None, places)


def ece_axis(ax: Axes, rows: pd.DataFrame | None, places: range) -> None:
    """For ECEs in rows: each row's noise floor, as a bar behind it."""
    if rows is not None and has_values(rows, "ece_floor"):
        ax.barh(places, rows["ece_floor"], 0.7, **NOISE)
        legend_above(ax)
    percent(ax.xaxis, most=5)
    ax.set_xlim(0, None)
