"""Plots of anytime prediction, and of prediction sets and intervals."""

import pandas as pd
from matplotlib.axes import Axes

from layerlens.errors import LayerlensError
from layerlens.figures.names import short
from layerlens.figures.style import (
    BLACK,
    GREY,
    band,
    layer_axis,
    legend,
    looks,
    marker,
    percent,
    plot,
    rows_of_layer,
    rows_with,
)

LABELS = {
    "ece": "Expected calibration error",
    "entropy": "Mean entropy, in nats",
    "label_probability": "Mean probability of the true class",
    "gain_per_cost": "Accuracy gained per unit of cost",
    "overthinking": "Right earlier, but wrong here",
    "hindsight_improvability": "Mistakes that were right earlier",
    "coverage": "Sets that hold the true answer",
    "consistency": "Share also in all earlier sets",
    "size": "Mean size",
    "empty": "Share of empty sets",
}
NOT_SHARES = ("entropy", "gain_per_cost", "size")


def _by_method(frame: pd.DataFrame, ax: Axes, metric: str) -> None:
    styles = looks(frame["method"])
    for method, rows in frame.groupby("method", sort=False):
        ax.plot(rows["layer"], rows[metric], marker=marker(rows), **styles[method])
        band(ax, rows, metric, styles[method]["color"])
    layer_axis(ax, frame)
    if metric not in NOT_SHARES:
        percent(ax.yaxis)
    ax.set_ylabel(LABELS.get(metric, metric.replace("_", " ").capitalize()))


@plot("anytime")
def anytime(methods: pd.DataFrame, ax: Axes, metric: str = "accuracy") -> None:
    """One column of the `anytime` table by layer, for the softmax, the product and caching."""
    _by_method(methods, ax, metric)
    legend(ax)


@plot("monotonicity")
def monotonicity(drops: pd.DataFrame, ax: Axes) -> None:
    """The share of samples whose true class's probability ever falls by more than a given amount."""
    styles = looks(drops["method"])
    for method, rows in drops.groupby("method", sort=False):
        ax.plot(rows["drop"], rows["share"], marker="o", **styles[method])
    percent(ax.yaxis)
    ax.set(xlabel="Fall in the true class's probability", ylabel="Samples with a larger fall", xlim=(0, None))
    legend(ax)


@plot("trajectories")
def trajectories(samples: pd.DataFrame, ax: Axes, method: str = "softmax") -> None:
    """The true class's probability by layer, for a few samples."""
    paths = rows_with(samples, "method", method).pivot(index="layer", columns="sample_id", values="label_probability")
    ax.plot(paths.index, paths.to_numpy(), color=looks(samples["method"])[method]["color"], lw=0.9, alpha=0.6)
    layer_axis(ax, samples)
    ax.set(ylabel="Probability of the true class", ylim=(-0.02, 1.02), title=short(method))


@plot("sets")
def sets(methods: pd.DataFrame, ax: Axes, metric: str = "coverage") -> None:
    """`coverage` beside the level asked for, `size`, `consistency` or `empty`, by layer."""
    _by_method(methods, ax, metric)
    if metric == "coverage":
        ax.axhline(methods["level"].iloc[0], color=BLACK, linestyle="--", lw=0.8, label="asked for")
    if metric == "size":
        ax.set_ylim(0)
    legend(ax)


@plot("intervals")
def bands(intervals: pd.DataFrame, ax: Axes, layer: int | str = -1, method: str = "avcs") -> None:
    """One layer's intervals around the targets, along the input if that is one number, else the prediction."""
    if not len(intervals):
        raise LayerlensError("The table of intervals is empty.")
    rows = rows_of_layer(rows_with(intervals, "method", method), layer)
    along = "x" if rows["x"].notna().all() else "mean"
    rows = rows.sort_values(along)
    ax.vlines(
        rows[along],
        rows["lower"],
        rows["upper"],
        color=looks(intervals["method"])[method]["color"],
        alpha=0.35,
        label=method,
        rasterized=True,
    )
    ax.plot(rows[along], rows["target"], ".", color=BLACK, ms=2, label="target")
    empty = rows.loc[rows["empty"], along]
    ax.plot(empty, [0.03] * len(empty), "|", color=GREY, ms=7, transform=ax.get_xaxis_transform(), label="empty set")
    known = rows["target"].dropna()
    if len(known) and (margin := 0.4 * (known.max() - known.min())):
        ax.set_ylim(known.min() - margin, known.max() + margin)
    ax.set(xlabel="Input" if along == "x" else "Prediction", ylabel="Target")
    ax.set_title(short(rows["name"].iloc[0]), parse_math=False)
