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
    percent,
    plot,
    rows_with,
)

PALE = "#E8EEF3"
MAX_ID, THUMBNAIL_POINTS = 34, 28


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


def _final_class(rows: pd.DataFrame) -> str:
    last = rows.iloc[-1]
    if "final_class" in last:
        return short(last["final_class"])
    if last["correct"] or last["as_decided"]:
        return short(last["class" if last["correct"] else "decided_class"])
    return "a third class"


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
    title = f"id {short(first['sample_id'], MAX_ID)}\ntruly {short(first['class'])}; ends as {_final_class(rows)}"
    ax.set_title(title, parse_math=False)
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
        f"id {short(first['sample_id'], MAX_ID)}",
        f"truly {short(first['class'])}",
        f"settles on {short(first['decided_class'])}",
        f"ends as {_final_class(rows)}",
    )
    ax.set_title("\n".join(lines), parse_math=False, size=7.5)
