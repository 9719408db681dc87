"""Plots of single samples."""

import io

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.image import imread

from layerlens.errors import LayerlensError
from layerlens.figures.style import BLACK, BLUE, GREEN, RED, layer_axis, percent, plot, rows_with, short

PALE = "#E8EEF3"


def _one(examples: pd.DataFrame, kind: str, number: int) -> pd.DataFrame:
    rows = rows_with(examples, "kind", kind)
    if number >= len(ids := rows["sample_id"].unique()):
        raise LayerlensError(f"The table has {len(ids)} samples of the kind {kind}.")
    return rows[rows["sample_id"] == ids[number]]


def thumbnail(rows: pd.DataFrame, ax: Axes) -> None:
    ax.set_axis_off()
    if encoded := rows["png"].iloc[0]:
        ax.imshow(imread(io.BytesIO(encoded)), interpolation="nearest")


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
        ec="white",
        lw=0.3,
    )
    layer_axis(ax, rows)
    ax.set(ylabel=f"{len(used)} random samples", yticks=[])


@plot("examples")
def sample_confidence(examples: pd.DataFrame, ax: Axes, kind: str = "misleading", number: int = 0) -> None:
    """One sample's confidence at each layer, and whether that layer is right."""
    rows = _one(examples, kind, number)
    for correct, colour, label in ((True, BLUE, "right"), (False, RED, "wrong")):
        ax.bar(rows["layer"], rows["confidence"].where(rows["correct"] == correct, 0), color=colour, label=label)
    layer_axis(ax, rows)
    percent(ax.yaxis)
    ax.set(ylabel="Confidence", ylim=(0, 1.15), yticks=[0, 0.25, 0.5, 0.75, 1])
    ax.set_title(f"Truly {short(rows['class'].iloc[0])}", parse_math=False)
    ax.legend(ncols=2, loc="upper right")


@plot("examples")
def sample_timeline(examples: pd.DataFrame, ax: Axes, kind: str = "early-wrong", number: int = 0) -> None:
    """One sample's confidence, under two lanes: whether each layer predicts as decided, and as the last does."""
    rows = _one(examples, kind, number)
    first = rows.iloc[0]
    for bottom, column, colour in ((1.22, "as_decided", BLUE), (1.08, "as_final", GREEN)):
        ax.bar(rows["layer"], 0.12, 0.9, bottom, color=np.where(rows[column], colour, PALE).tolist())
    ax.plot(rows["layer"], rows["confidence"], ".-", color=BLACK, lw=1)
    ax.vlines(first["decision_layer"], 0, 1.05, color=RED, linestyle="--", lw=1)
    ax.set_yticks([0, 0.5, 1, 1.14, 1.28], ["0", "0.5", "1", "as final", "as decided"], size=7)
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]
    ax.set(xlabel="Layer", ylim=(0, 1.36))
    ax.set_title(f"{short(first['class'])} → {short(first['decided_class'])}", parse_math=False, size=8)
    ax.grid(False)
