"""Plots of where predictions settle."""

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from layerlens.figures.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    layer_axis,
    percent,
    plot,
    rows_with,
    short,
    spread,
)
from layerlens.tables.measures import has_values

BAND_COLOURS = {"early": SKY, "mid": ORANGE, "late": PURPLE}
MAX_CLASSES = 24


@plot("decision_layers")
def stable_but_wrong(decisions: pd.DataFrame, ax: Axes, k: int = 2) -> None:
    """The share of wrong predictions among the samples that settle at each layer.

    Without labels, the share that differs from the full model's.
    """
    rows, outcome = rows_with(decisions, "k", k), "wrong"
    if not has_values(rows, "sbw") and "agreement" in rows:
        rows, outcome = rows.assign(sbw=1 - rows["agreement"]), "disagrees"
    for band, of_band in rows.groupby("band", sort=False):
        bars = ax.bar(of_band["layer"], of_band["sbw"].fillna(0), color=BAND_COLOURS[band], label=band)
        if len(rows) <= 16:
            ax.bar_label(bars, [f"{count:,}" for count in of_band["count"]], size=6, padding=1.5, color="#444444")
    layer_axis(ax, rows)
    percent(ax.yaxis)
    ax.set(ylabel=f"Stable but {outcome} (k = {k})", ylim=(0, 1.19), yticks=[0, 0.25, 0.5, 0.75, 1])
    ax.legend(ncols=3, loc="upper right")


@plot("decision_layers")
def decision_distribution(decisions: pd.DataFrame, ax: Axes, k: int = 2) -> None:
    """Where samples settle, first settle on the truth (ECSL), and settle while never right (AWF)."""
    rows = rows_with(decisions, "k", k)
    series = (("share", BLUE, "decision layer"), ("ecsl_share", GREEN, "ECSL"), ("awf_share", RED, "AWF"))
    shown = [bars for bars in series if has_values(rows, bars[0])]
    width = 0.84 / len(shown)
    for position, (column, colour, label) in enumerate(shown):
        ax.bar(
            rows["layer"] + width * (position - (len(shown) - 1) / 2), rows[column], width, color=colour, label=label
        )
    layer_axis(ax, rows)
    percent(ax.yaxis)
    ax.set(ylabel=f"Share of samples (k = {k})", xlabel="Layer (the last includes never)")
    ax.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))


@plot("decision_layers")
def cumulative_decisions(decisions: pd.DataFrame, ax: Axes) -> None:
    """The share of samples that have settled by each layer, for each window."""
    for k, rows in decisions.groupby("k"):
        colour = colormaps["viridis"](0.85 * (k - 1) / max(decisions["k"].max() - 1, 1))
        ax.plot(rows["layer"], rows["cumulative"], "o-", color=colour, label=f"k = {k}")
    ax.axhline(0.5, color=GREY, linestyle="--", lw=0.8)
    layer_axis(ax, decisions)
    percent(ax.yaxis)
    ax.set(xlabel="Layer (the last includes never)", ylabel="Settled by this layer", ylim=(0, 1.03))
    ax.legend()


@plot("flips")
def flip_histogram(flips: pd.DataFrame, ax: Axes, metric: str = "flips") -> None:
    """The distribution of one column of the `flips` table."""
    shares = flips[metric].value_counts(normalize=True)
    ax.bar(shares.index, shares, color=BLUE)
    labels = {
        "flips": "Changes of prediction",
        "max_run": "Longest run, in layers",
        "first_flip": "Layer of the first change",
    }
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.xaxis.grid(False)
    percent(ax.yaxis)
    ax.set(xlabel=labels.get(metric, metric), ylabel="Share of samples")


@plot("decision_classes")
def decisions_by_class(classes: pd.DataFrame, ax: Axes, k: int = 2) -> None:
    """Each class's mean decision layer and ECSL. Of many classes, an even spread from first to last."""
    rows = rows_with(classes, "k", k).sort_values("ecsl", kind="stable")
    shown = rows.iloc[spread(len(rows), MAX_CLASSES)]
    places = range(len(shown))
    ax.hlines(places, shown["decision_layer"], shown["ecsl"], color="#CCCCCC", zorder=1)
    ax.plot(shown["decision_layer"], places, "o", color=BLUE, ms=5, label="settles")
    ax.plot(shown["ecsl"], places, "D", color=GREEN, ms=4, label="settles on the truth (ECSL)")
    ax.set_yticks(places, [short(name) for name in shown["class"]], parse_math=False)
    ax.yaxis.grid(False)
    ax.set(
        xlabel=f"Mean layer (k = {k})",
        xlim=(0, None),
        ylabel=f"{len(shown)} of {len(rows):,} classes" * (len(shown) < len(rows)),
    )
    ax.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
