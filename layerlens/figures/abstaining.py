"""Plots of selective prediction: what is gained by answering only the most confident samples."""

from collections.abc import Sequence

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from layerlens.errors import require_choice
from layerlens.figures.names import short_names
from layerlens.figures.style import BLUE, GREY, band, layer_axis, legend, marker, percent, plot, rows_of_layer, spread

AREAS = {"auroc": "AUROC (higher is better)", "aurc": "AURC (lower is better)"}


@plot("risk_coverage")
def risk_coverage(curves: pd.DataFrame, ax: Axes, layers: Sequence[int | str] | None = None) -> None:
    """The error rate among the most confident samples. The last of `layers` stands out, with its 95% band.

    By default they are the last layer, and those a third and two thirds of the way to it.
    """
    chosen = spread(curves["layer"].nunique(), 4)[-3:] if layers is None else layers
    *earlier, last = shown = [rows_of_layer(curves, layer) for layer in chosen]
    *labels, label = short_names(rows["name"].iloc[0] for rows in shown)
    for position, rows in enumerate(earlier):
        colour = colormaps["Greys"](0.35 + 0.4 * position / len(earlier))
        ax.plot(rows["coverage"], rows["risk"], color=colour, lw=1, label=labels[position])
    ax.plot(last["coverage"], last["risk"], color=BLUE, lw=2, label=label)
    # The band of the first few samples would reach far up, and squeeze the curves.
    band(ax, last[last["coverage"] >= 0.1], "risk", BLUE, x="coverage")
    percent(ax.xaxis, ax.yaxis)
    ax.set(xlabel="Share of samples answered, most confident first", ylabel="Error rate of those answered")
    ax.set(xlim=(0, 1), ylim=(0, None))
    legend(ax, title="Layer", title_fontsize=8, alignment="left", loc="upper left")


@plot("selective")
def selective(layers: pd.DataFrame, ax: Axes, metric: str = "auroc") -> None:
    """`auroc` beside that of guessing, or `aurc` beside the best that the layer's error rate allows."""
    require_choice("metric", metric, AREAS)
    ax.plot(layers["layer"], layers[metric], marker=marker(layers), color=BLUE, label="measured")
    band(ax, layers, metric, BLUE)
    if metric == "auroc":
        ax.axhline(0.5, color=GREY, linestyle=":", label="guessing")
        ax.set_ylim(None, 1)
    else:
        ax.plot(layers["layer"], layers["aurc_best"], "--", color=GREY, label="if all errors came last")
        ax.set_ylim(0, None)
    layer_axis(ax, layers)
    percent(ax.yaxis)
    ax.set_ylabel(AREAS[metric])
    legend(ax)
