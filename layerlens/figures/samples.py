"""Plots of single samples."""

import io

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.image import imread
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from matplotlib.ticker import MaxNLocator

from layerlens.errors import LayerlensError
from layerlens.figures.names import short
from layerlens.figures.style import (
    BLACK,
    BLUE,
    MAX_MARKERS,
    RED,
    bars,
    layer_axis,
    legend,
    legend_above,
    name_rows,
    percent,
    plot,
    rows_with,
)

PALE = "#E8EEF3"
MAX_ID, MAX_PAIRS, THUMBNAIL_POINTS = 34, 10, 28


def _one(examples: pd.DataFrame, kind: str, number: int) -> pd.DataFrame:
    rows = rows_with(examples, "kind", kind)
    if number >= len(ids := rows["sample_id"].unique()):
        raise LayerlensError(f"The table has {len(ids)} samples of the kind {kind}.")
    return rows[rows["sample_id"] == ids[number]]


def add_thumbnail(rows: pd.DataFrame, ax: Axes) -> None:
    """Puts the sample's picture above the right of its plot, if it has one."""
    if encoded := rows["png"].iloc[0]:
        pixels = imread(io.BytesIO(encoded))
        image = OffsetImage(pixels, zoom=THUMBNAIL_POINTS / max(pixels.shape[:2]), cmap="gray", norm=Normalize(0, 1))
        ax.add_artist(AnnotationBbox(image, (1, 1.03), xycoords="axes fraction", box_alignment=(1, 0), pad=0))


def _identity(sample: pd.Series, most: int) -> list[str]:
    """Lines with a sample's id, and the start of its text if it is one."""
    text = sample.get("text")
    return [f"id {short(sample['sample_id'], most)}", *([f"“{short(text, most)}”"] if text else [])]


def _confidence_bars(rows: pd.DataFrame, ax: Axes) -> None:
    for correct, colour, label in ((True, BLUE, "right"), (False, RED, "wrong")):
        bars(ax, rows["layer"], rows["confidence"].where(rows["correct"] == correct), color=colour, label=label)
    percent(ax.yaxis, most=4)
    ax.set(ylabel="Confidence", ylim=(0, 1))


@plot("examples")
def oracle_map(examples: pd.DataFrame, ax: Axes) -> None:
    """The layers that an oracle would use for each of a random few samples."""
    rows = rows_with(examples, "kind", "random")
    used = (rows["layer"] <= rows["oracle_layer"]).to_numpy().reshape(-1, rows["layer"].nunique())
    edges = [np.arange(count + 1) - 0.5 for count in used.shape[::-1]]
    ax.pcolormesh(
        *edges,
        used[np.argsort(used.sum(axis=1))],
        cmap=ListedColormap([PALE, BLUE]),
        vmin=0,
        vmax=1,
        ec="white" if used.shape[1] <= MAX_MARKERS else "none",
        lw=0.3,
        rasterized=used.shape[1] > MAX_MARKERS,
    )
    layer_axis(ax, rows)
    ax.set(ylabel=f"{len(used)} random samples", yticks=[])
    for colour, label in ((BLUE, "needed"), (PALE, "could be skipped")):
        bars(ax, [], [], color=colour, label=label)
    legend_above(ax)


@plot("examples")
def sample_confidence(examples: pd.DataFrame, ax: Axes, kind: str = "misleading", number: int = 0) -> None:
    """One sample's confidence at each layer, and whether that layer is right."""
    rows = _one(examples, kind, number)
    _confidence_bars(rows, ax)
    layer_axis(ax, rows)
    first = rows.iloc[0]
    outcome = f"truly {short(first['class'])}; ends as {short(first['final_class'])}"
    ax.set_title("\n".join([*_identity(first, 2 * MAX_ID), outcome]), parse_math=False)
    legend(ax, loc="upper left", bbox_to_anchor=(1, 1))


@plot("examples")
def sample_timeline(examples: pd.DataFrame, ax: Axes, kind: str = "early-wrong", number: int = 0) -> None:
    """One sample's confidence at each layer and whether that is right, with the layer at which it settles."""
    rows = _one(examples, kind, number)
    first = rows.iloc[0]
    _confidence_bars(rows, ax)
    ax.plot(first["decision_layer"], 1.08, "v", color=BLACK, ms=5, label="settles here")
    ax.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, min_n_ticks=1))
    ax.xaxis.grid(False)
    ax.set(xlabel="Layer", ylim=(0, 1.15), yticks=[0, 0.5, 1])
    lines = (
        *_identity(first, MAX_ID),
        f"truly {short(first['class'])}",
        f"settles on {short(first['decided_class'])}",
        f"ends as {short(first['final_class'])}",
    )
    ax.set_title("\n".join(lines), parse_math=False, size=7.5)


@plot("suspects")
def suspects(ranked: pd.DataFrame, ax: Axes) -> None:
    """The evidence against each label, from the most suspect. Where the curve flattens, checking pays less."""
    # Ranks that are evenly spaced on the axis, so that a million samples draw as quickly as a thousand.
    ranks = np.unique(np.geomspace(1, len(ranked), 300).round().astype(int))
    ax.plot(ranks, ranked["score"].iloc[ranks - 1], color=BLUE)
    ax.set(xscale="log", xlabel=f"Rank, among {len(ranked):,} labelled samples", ylabel="Evidence against the label")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.minorticks_off()


@plot("suspects")
def suspect_pairs(ranked: pd.DataFrame, ax: Axes, top: int = 100) -> None:
    """The commonest pairs of a label and another, suggested class, among the `top` most suspect samples."""
    worst = ranked.head(top)
    counts = worst[worst["label"] != worst["suggested"]].groupby(["label", "suggested"]).size()
    counts = counts.sort_values(ascending=False, kind="stable").head(MAX_PAIRS)
    if len(counts):
        places = name_rows(ax, (f"{short(label)} → {short(suggested)}" for label, suggested in counts.index))
        ax.barh(places, counts, 0.7, color=RED)
    else:
        ax.text(0.5, 0.5, "No other class is suggested.", ha="center", transform=ax.transAxes)
        ax.set_yticks([])
    ax.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True))
    ax.set(xlabel=f"Samples, of the {len(worst):,} most suspect", title="Label → suggested class")
