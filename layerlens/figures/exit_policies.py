"""Plots of exit policies, for one run or several."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from layerlens.figures.style import (
    BLACK,
    COLOURS,
    GREY,
    MEASURE_LABELS,
    layer_axis,
    legend_beside,
    look,
    percent,
    plot,
    rows_with,
    short,
    spread,
)
from layerlens.figures.timeline import MAX_CLASSES
from layerlens.tables.measures import measure_in

COST_LABELS = {
    "cost": "Cost, as a share of the plain model's",
    "mean_layers": "Mean layers",
    "macs": "Mean MACs, in millions",
}
MARKERS: dict[str, dict[str, Any]] = {
    "static": {"marker": "o"},
    "certified": {"marker": "P", "ms": 9, "mec": "white", "mew": 0.5, "zorder": 4},
    "oracle": {"marker": "*", "ms": 9},
    "stability": {"marker": "D", "ms": 5},
}
UNJOINED: dict[str, Any] = {"linestyle": "none", "zorder": 3}
WITH_TARGET = ("confidence", "confidence-scaled", "laplace", "pcee", "pcee-ws")


def _cost_axis(ax: Axes, frame: pd.DataFrame, x: str) -> pd.DataFrame:
    ax.set_xlabel(COST_LABELS[x])
    if x == "cost":
        percent(ax.xaxis)
    in_millions = x == "macs" and frame[x].max() > 1e5
    if x == "macs" and not in_millions:
        ax.set_xlabel("Mean cost")
    return frame.assign(x=frame[x] / (1e6 if in_millions else 1))


@plot("policies")
def frontier(policies: pd.DataFrame, ax: Axes, x: str = "cost", *, certified: pd.DataFrame | None = None) -> None:
    """Accuracy against `cost`, `mean_layers` or `macs`, for every policy at every threshold.

    `certified` is the table of that name, whose policy is marked. Without labels, it shows agreement.
    """
    y = measure_in(policies)
    for name, rows in _cost_axis(ax, policies, x).groupby("policy", sort=False):
        alone: dict[str, Any] = UNJOINED if len(rows) == 1 else {"lw": 1.2}
        ax.plot(rows["x"], rows[y], **look(name) | MARKERS.get(name, {}) | alone)
    if certified is not None and x in certified and y in certified and len(certified):
        ax.plot(certified[x], certified[y], **look("certified") | MARKERS["certified"] | UNJOINED)
    cuts = policies[policies["policy"] == "static"]
    floor = cuts.loc[cuts["cost"] <= cuts["cost"].min() + 0.01, y].max()
    if x != "mean_layers" and floor > policies[y].min():
        # Below the best of the cheapest cuts there is nothing to choose, and it would squeeze the rest.
        ax.set_ylim(floor - 0.02, policies[y].max() + 0.01)
    percent(ax.yaxis)
    ax.set_ylabel(MEASURE_LABELS[y])
    legend_beside(ax)


@plot("policies")
def target_accuracy(policies: pd.DataFrame, ax: Axes, names: Sequence[str] = WITH_TARGET) -> None:
    """Accuracy against the threshold. Below the diagonal, a policy misses the target that its threshold states."""
    shown = policies[policies["policy"].isin(names)]
    low, high = shown["accuracy"].min(), shown["accuracy"].max()
    margin = max(0.02, 0.08 * (high - low))
    ax.fill_between([0, 1], 0, [0, 1], color=GREY, alpha=0.15, lw=0, label="target missed")
    for name, rows in shown.groupby("policy", sort=False):
        ax.plot(rows["threshold"], rows["accuracy"], **look(name))
    percent(ax.xaxis, ax.yaxis)
    ax.set(xlabel="Threshold, or target accuracy", ylabel="Accuracy", xlim=(0, 1), ylim=(low - margin, high + margin))
    legend_beside(ax)


@plot("targets")
def targets(aimed: pd.DataFrame, ax: Axes, metric: str = "surplus") -> None:
    """Against the target: the `surplus` of test accuracy or agreement over it, or the `cost`."""
    measure = measure_in(aimed)
    aimed = aimed.assign(surplus=aimed[measure] - aimed["target"])
    for name, rows in aimed[aimed["policy"].isin(("confidence", "pcee", "static", "certified"))].groupby(
        "policy", sort=False
    ):
        ax.plot(rows["target"], rows[metric], **look(name) | (MARKERS[name] if name == "certified" else {}))
    if metric == "surplus":
        ax.axhline(0, color=BLACK, lw=0.8)
    percent(ax.xaxis, ax.yaxis)
    ax.set(
        xlabel=f"Target {measure}",
        ylabel=f"Test {measure} less the target" if metric == "surplus" else COST_LABELS[metric],
    )
    ax.legend()


@plot("certified_classes")
def exits_by_class(classes: pd.DataFrame, ax: Axes) -> None:
    """The share of each class that leaves at each exit. Of many classes, an even spread from worst hit to least."""
    ranked = classes.drop_duplicates("label").sort_values("change", kind="stable")
    shown = ranked.iloc[spread(len(ranked), MAX_CLASSES)]
    shares = classes.pivot(index="label", columns="layer", values="share").loc[shown["label"]]
    image = ax.imshow(shares, cmap="Blues", vmin=0, aspect="auto")
    percent(ax.figure.colorbar(image, ax=ax, label="Share of the class leaving").ax.yaxis)
    names = [
        f"{short(name)} ({100 * change:+.1f})" for name, change in zip(shown["class"], shown["change"], strict=True)
    ]
    ax.set_yticks(range(len(shown)), names, parse_math=False)
    layer_axis(ax, classes.assign(layer=classes["layer"].rank(method="dense").astype(int) - 1))
    ax.set(xlabel="Exit", ylabel="Class (change in accuracy, in points)")
    ax.grid(False)


@plot("exits")
def exit_shares(exits: pd.DataFrame, ax: Axes, policy: str = "confidence") -> None:
    """The share of samples that leave at each layer, at every threshold."""
    rows = rows_with(exits, "policy", policy)
    varied = "threshold" if rows["threshold"].notna().any() else "setting"
    shares = rows.fillna({varied: 0}).pivot(index=varied, columns="layer", values="share")
    mesh = ax.pcolormesh(shares.columns, shares.index, shares, cmap="Blues", vmin=0, vmax=1, rasterized=True)
    percent(ax.figure.colorbar(mesh, ax=ax, label="Share leaving").ax.yaxis)
    layer_axis(ax, rows)
    ax.set(ylabel=varied.capitalize(), title=policy)
    ax.grid(False)


@plot("compare_policies")
def model_comparison(policies: pd.DataFrame, ax: Axes, x: str = "macs", policy: str = "pcee") -> None:
    """Each model's error against `macs` or `mean_layers`: under `policy`, cut at each exit, and with the oracle."""
    policies = _cost_axis(ax, policies, x).assign(error=1 - policies["accuracy"])
    for (model, rows), colour in zip(policies.groupby("model", sort=False), cycle(COLOURS[:-1])):
        swept, cuts, oracle = (rows[rows["policy"] == name] for name in (policy, "static", "oracle"))
        ax.fill_between(
            swept["x"],
            *(swept["error"] + side * swept["accuracy_sd"] for side in (-1, 1)),
            color=colour,
            alpha=0.2,
            lw=0,
        )
        ax.plot(swept["x"], swept["error"], color=colour, label=short(model))
        ax.plot(cuts["x"], cuts["error"], "s:", color=colour, lw=0.8)
        ax.plot(oracle["x"], oracle["error"], "*", color=colour, ms=9)
    for marks, label in (("-", policy), ("s:", "cut at one exit"), ("*", "oracle")):
        ax.plot([], [], marks, color=GREY, label=label)
    if x == "macs":
        front = policies[policies["pareto"]]
        ax.plot(front["x"], front["error"], ".", color=BLACK, ms=2, label="Pareto front, any policy")
    percent(ax.yaxis)
    ax.set_ylabel("Error")
    legend_beside(ax)
