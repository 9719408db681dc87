"""Plots of the tables that divide the samples by class or by a column: a row for each value, with 95% intervals.

Each takes `by`, the column to show if the table has several. Of many values, it shows the worst and says so.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from layerlens.errors import require_choice
from layerlens.figures.calibration import METRICS, ece_axis
from layerlens.figures.names import short, short_names
from layerlens.figures.style import (
    BLACK,
    BLUE,
    MAX_CLASSES,
    MEASURE_LABELS,
    ORANGE,
    dots,
    legend_above,
    looks,
    name_rows,
    percent,
    plot,
    rows_of_layer,
    rows_with,
    with_own,
)
from layerlens.figures.timeline import settling_dots
from layerlens.tables.measures import has_values

EXIT_LABELS = {"change": "Change in accuracy, in points", "cost": "Share of the full model's compute", **MEASURE_LABELS}


def worst_values(rows: pd.DataFrame, badness: pd.Series, most: int = MAX_CLASSES) -> pd.DataFrame:
    """The rows of every value, in their own order. Of too many values, those of the worst, worst first."""
    if rows["value"].nunique() <= most:
        return rows
    ranked = badness.groupby(rows["value"], sort=False).max().sort_values(ascending=False, kind="stable")
    place = rows["value"].map({value: place for place, value in enumerate(ranked.index[:most])})
    return rows.loc[place.dropna().sort_values(kind="stable").index]


def miscalibration(rows: pd.DataFrame) -> pd.Series:
    """What is left of the ECE after noise, which would otherwise rank the rarest values worst."""
    return rows["ece_low"].where(rows["calibrator"] == "none")


def lateness(rows: pd.DataFrame) -> pd.Series:
    return rows["mean"]


def loss(rows: pd.DataFrame) -> pd.Series:
    """Under the first policy."""
    return -rows["change" if has_values(rows, "change") else "agreement"].where(
        rows["policy"] == rows["policy"].iloc[0]
    )


def shortfall(rows: pd.DataFrame) -> pd.Series:
    """Of the coverage, under the method that serves a value worst."""
    return -rows["coverage_high"]


def main_policies(rows: pd.DataFrame) -> pd.DataFrame:
    """The first policy, which is the certified one if the run has any, and the user's own."""
    return with_own(rows, "policy", rows["policy"].head(1))


def main_sets(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[~rows["method"].str.endswith("-intersected")]


def _named_rows(
    ax: Axes, frame: pd.DataFrame, by: str | None, badness: Callable[[pd.DataFrame], pd.Series], which: str
) -> pd.DataFrame:
    """Names a row for each value that is shown, and returns their rows of `frame`, each with its `place`."""
    rows = rows_with(frame, "by", by or frame["by"].iloc[0]).reset_index(drop=True)
    shown = worst_values(rows, badness(rows))
    values, total = shown.drop_duplicates("value"), rows["value"].nunique()
    places = name_rows(ax, short_names(values["value"], 28), values["samples"])
    title = f"By {short(rows['by'].iloc[0])}"
    ax.set_title(title + (f": the {len(values)} of {total:,} {which}" if len(values) < total else ""), parse_math=False)
    return shown.assign(place=shown["value"].map(dict(zip(values["value"], places, strict=True))))


def _dots_of_each(ax: Axes, shown: pd.DataFrame, method: str, metric: str, styles: dict[str, dict[str, str]]) -> None:
    methods = shown.groupby(method, sort=False)
    offsets = 0.8 * (np.arange(len(methods)) - (len(methods) - 1) / 2) / len(methods)
    for offset, (name, rows) in zip(offsets, methods, strict=True):
        dots(ax, rows, metric, rows["place"] + offset, styles[name]["color"], label=styles[name]["label"])


@plot("calibration_by")
def calibration_by(
    study: pd.DataFrame, ax: Axes, metric: str = "ece", *, by: str | None = None, layer: int | str = -1
) -> None:
    """One layer's `ece` over its noise floor, also after your own calibrators, or `accuracy` and confidence."""
    require_choice("metric", metric, ("ece", "accuracy"))
    rows = with_own(rows_of_layer(study, layer), "calibrator", ["none"])
    shown = _named_rows(ax, rows, by, miscalibration, "that are worst calibrated")
    plain = shown[shown["calibrator"] == "none"]
    if metric == "ece":
        _dots_of_each(ax, shown, "calibrator", metric, looks(study["calibrator"]))
        ece_axis(ax, plain, range(len(plain)))
        ax.set_xlabel(METRICS[metric])
    else:
        dots(ax, plain, metric, plain["place"], BLUE, label="accuracy")
        ax.plot(plain["confidence"], plain["place"], "|", color=ORANGE, ms=10, mew=2, label="mean confidence")
        percent(ax.xaxis, most=5)
        ax.set_xlabel("Accuracy and confidence")
    legend_above(ax)


@plot("decisions_by")
def decisions_by(
    summary: pd.DataFrame, ax: Axes, metric: str = "settled_layer", *, by: str | None = None, k: int = 2
) -> None:
    """`settled_layer`, `never_stable`, `settled_wrong` or `changes_later`."""
    shown = _named_rows(ax, rows_with(summary, "k", k), by, lateness, "that settle latest")
    settling_dots(ax, shown, metric, shown["place"])


@plot("exits_by")
def exits_by(served: pd.DataFrame, ax: Axes, metric: str | None = None, *, by: str | None = None) -> None:
    """The `change` in accuracy, `accuracy`, `agreement` or `cost`, under the table's first policy and your own.

    By default the change, or without labels the agreement.
    """
    metric = metric or ("change" if has_values(served, "change") else "agreement")
    require_choice("metric", metric, EXIT_LABELS)
    shown = _named_rows(ax, main_policies(served), by, loss, "that lose most")
    if metric == "change":
        shown = shown.assign(**{name: 100 * shown[name] for name in ("change", "change_low", "change_high")})
        ax.axvline(0, color=BLACK, lw=0.8)
    else:
        percent(ax.xaxis, most=4)
    _dots_of_each(ax, shown, "policy", metric, looks(served["policy"]))
    ax.set(xlabel=EXIT_LABELS[metric], xlim=(0 if metric == "cost" else None, None))
    legend_above(ax)


@plot("sets_by")
def sets_by(
    methods: pd.DataFrame, ax: Axes, metric: str = "coverage", *, by: str | None = None, layer: int | str = -1
) -> None:
    """One layer's prediction sets: their `coverage` beside the level asked for, or their `size`."""
    require_choice("metric", metric, ("coverage", "size"))
    shown = _named_rows(ax, main_sets(rows_of_layer(methods, layer)), by, shortfall, "that are covered least")
    _dots_of_each(ax, shown, "method", metric, looks(methods["method"]))
    if metric == "coverage":
        ax.axvline(shown["level"].iloc[0], color=BLACK, linestyle="--", lw=0.8, label="asked for")
        percent(ax.xaxis, most=4)
        ax.set_xlabel("Sets that hold the true answer")
    else:
        ax.set(xlabel="Mean size", xlim=(0, None))
    legend_above(ax)
