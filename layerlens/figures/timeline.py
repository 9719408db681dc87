"""Plots of where predictions settle.

In the paper's columns the last layer stands for "never", since no run of equal predictions can start there.
"""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from layerlens.errors import require_choice
from layerlens.figures.names import short_names
from layerlens.figures.style import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    MAX_CLASSES,
    ORANGE,
    RED,
    band,
    bars,
    dots,
    layer_axis,
    legend,
    legend_above,
    marker,
    name_rows,
    percent,
    plot,
    rows_with,
    worst_of,
)
from layerlens.tables.measures import has_values

NEVER = "never"
SETTLING_LABELS = {
    "settled_layer": "Mean layer, of those that settle",
    "never_stable": "Never settle",
    "settled_wrong": "Wrong, of those that settle",
    "changes_later": "Change after settling",
}
FLIP_LABELS = {
    "flips": "Changes of prediction",
    "max_run": "Longest run, in layers",
    "first_flip": "Layer of the first change",
}


def _mistaken(rows: pd.DataFrame) -> tuple[pd.Series, bool]:
    """The share of each layer's decisions that are wrong, or without labels not the full model's; and which it is."""
    has_labels = has_values(rows, "sbw")
    return rows["sbw"] if has_labels else 1 - rows["agreement"], has_labels


def _axis_ending_in_never(ax: Axes, rows: pd.DataFrame) -> float:
    """Returns the place of "never", which is set apart so that it is seen among many layers too."""
    layer_axis(ax, rows.iloc[:-1] if len(rows) > 1 else rows)
    step = max(1.0, len(rows) / 14)
    place = rows["layer"].iloc[-1] - 1 + 1.3 * step + (len(rows) == 1)
    labels = [label.get_text() for label in ax.get_xticklabels()]
    ax.set_xticks([*ax.get_xticks(), place], [*labels, NEVER], parse_math=False)
    ax.set(xlim=(ax.get_xlim()[0], place + 0.6 * step), xlabel="Layer at which the prediction settles")
    return place


def _never_width(rows: pd.DataFrame) -> float:
    return 0.8 * max(1, len(rows) / 28)


@plot("decision_layers")
def settling(decisions: pd.DataFrame, ax: Axes, k: int = 2) -> None:
    """The share of samples that settle at each layer, split by whether they are right there, and that never do."""
    rows = rows_with(decisions, "k", k)
    settled, never = rows.iloc[:-1], rows["share"].iloc[-1]
    mistaken, has_labels = _mistaken(rows)
    good = settled["share"] * (1 - mistaken.iloc[:-1].fillna(0))
    outcomes = ("on the true class", "on a wrong class") if has_labels else ("as the full model", "otherwise")
    bars(ax, settled["layer"], good, color=BLUE, label=f"settles {outcomes[0]}")
    bars(ax, settled["layer"], settled["share"], bottom=good, color=ORANGE, label=f"settles {outcomes[1]}")
    last = ax.bar(_axis_ending_in_never(ax, rows), never, _never_width(rows), color=GREY, label="never settles")
    ax.bar_label(last, [f"{never:.1%}"], size=8, padding=2)
    percent(ax.yaxis)
    ax.set(ylabel="Share of samples", ylim=(0, 1.1 * rows["share"].max()))
    legend_above(ax)


@plot("decision_layers")
def stable_but_wrong(decisions: pd.DataFrame, ax: Axes, k: int = 2) -> None:
    """The share of wrong predictions among the samples that settle at each layer, and among those that never do.

    Without labels, the share that differs from the full model's.
    """
    rows = rows_with(decisions, "k", k)
    mistaken, has_labels = _mistaken(rows)
    bars(ax, rows["layer"].iloc[:-1], mistaken.iloc[:-1].fillna(0), color=ORANGE)
    ax.bar(_axis_ending_in_never(ax, rows), np.nan_to_num(mistaken.iloc[-1]), _never_width(rows), color=GREY)
    if has_values(rows, "settled_wrong_low"):
        ax.vlines(rows["layer"], rows["settled_wrong_low"], rows["settled_wrong_high"], color=BLACK, lw=0.7)
    elif has_values(rows, "settled_agreement_low"):
        ends = 1 - rows["settled_agreement_high"], 1 - rows["settled_agreement_low"]
        ax.vlines(rows["layer"], *ends, color=BLACK, lw=0.7)
    percent(ax.yaxis)
    ax.set(ylabel="Share of those that are wrong" if has_labels else "Share unlike the full model", ylim=(0, 1))


@plot("decision_layers")
def decision_distribution(decisions: pd.DataFrame, ax: Axes, k: int = 2) -> None:
    """Where samples settle, first settle on the truth (ECSL), and settle while no layer is right (AWF)."""
    rows = rows_with(decisions, "k", k)
    series = (
        ("share", BLUE, "settles"),
        ("ecsl_share", GREEN, "settles on the true class (ECSL)"),
        ("awf_share", RED, "settles, and no layer is right (AWF)"),
    )
    shown = [each for each in series if has_values(rows, each[0])]
    never, width = _axis_ending_in_never(ax, rows), 0.84 / len(shown)
    for position, (column, colour, label) in enumerate(shown):
        offset, wider = width * (position - (len(shown) - 1) / 2), _never_width(rows) / 0.8
        bars(ax, rows["layer"].iloc[:-1] + offset, rows[column].iloc[:-1], width=width, color=colour, label=label)
        ax.bar(never + offset * wider, rows[column].iloc[-1], width * wider, color=colour)
    percent(ax.yaxis)
    ax.set(xlabel="Layer at which that first happens", ylabel="Share of samples", ylim=(0, 1))
    legend(ax, loc="upper center")


@plot("decision_layers")
def cumulative_decisions(decisions: pd.DataFrame, ax: Axes) -> None:
    """The share of samples that have settled by each layer, for each window. The gap to 100% never settles."""
    for k, rows in decisions.groupby("k"):
        colour = colormaps["viridis"](0.85 * (k - 1) / max(decisions["k"].max() - 1, 1))
        never = rows["share"].iloc[-1]
        label = f"for {k + 1} layers (k = {k}); {never:.1%} never do"
        ax.plot(rows["layer"], rows["cumulative"].clip(upper=1 - never), marker=marker(rows), color=colour, label=label)
        band(ax, rows, "settled_cumulative", colour)
    layer_axis(ax, decisions)
    percent(ax.yaxis)
    ax.set(ylabel="Settled by this layer", ylim=(0, 1.03))
    legend(ax, title="Keeps one prediction", title_fontsize=8, alignment="left")


@plot("flips")
def flip_histogram(flips: pd.DataFrame, ax: Axes, metric: str = "flips") -> None:
    """The distribution of one column of the `flips` table. Samples that never change have a bar of their own."""
    is_never = (flips["flips"] == 0) & (metric == "first_flip")
    shares = flips.loc[~is_never, metric].value_counts().sort_index() / len(flips)
    bars(ax, shares.index, shares, color=BLUE)
    ax.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True, min_n_ticks=1))
    if metric == "first_flip":
        last = max(shares.index, default=1)
        ticks = [int(tick) for tick in MaxNLocator(nbins=5, integer=True).tick_values(0, last) if 0 < tick <= last]
        ax.bar(place := last + max(1.3, 0.2 * last), is_never.mean(), 0.8 * max(1, last / 20), color=GREY)
        ax.set_xticks([*ticks, place], [*map(str, ticks), NEVER])
    ax.xaxis.grid(False)
    percent(ax.yaxis)
    ax.set(xlabel=FLIP_LABELS.get(metric, metric), ylabel="Share of samples", ylim=(0, None))


def settling_dots(ax: Axes, rows: pd.DataFrame, metric: str, places: ArrayLike) -> None:
    require_choice("metric", metric, SETTLING_LABELS)
    is_layer = metric == "settled_layer"
    dots(ax, rows, metric, places, BLUE if is_layer else GREY)
    if not is_layer:
        percent(ax.xaxis, most=3)
    ax.set(xlabel=SETTLING_LABELS[metric], xlim=(0, max(ax.get_xlim()[1], 1 if is_layer else 0.01)))


@plot("decision_classes")
def decisions_by_class(classes: pd.DataFrame, ax: Axes, k: int = 2, *, metric: str = "settled_layer") -> None:
    """Each class's mean layer among its samples that settle, or with `never_stable` the share that never do.

    Of many classes, those that settle latest. There, a sample that never settles counts as the latest of all.
    """
    rows = rows_with(classes, "k", k)
    shown = rows.sort_values(["decision_layer", "samples"], ascending=False).head(MAX_CLASSES)
    places = name_rows(ax, short_names(shown["class"]), shown["samples"])
    settling_dots(ax, shown, metric, places)
    ax.set_title(worst_of(len(shown), len(rows), "classes", "that settle latest"))
