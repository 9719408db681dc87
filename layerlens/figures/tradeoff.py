"""Accuracy against cost: the full model, the certified policy, the plain cut and the policies that matter."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from layerlens.errors import require_choice
from layerlens.figures.style import (
    BLACK,
    GREY,
    LOOKS,
    MEASURE_LABELS,
    RED,
    legend,
    legend_beside,
    looks,
    marker,
    percent,
    plot,
)
from layerlens.planning.goals import BUDGET, SHARES
from layerlens.report.wording import level
from layerlens.tables.measures import has_values, measure_in

COST_LABELS = {
    "cost": "Compute, as a share of the full model's",
    "mean_layers": "Mean number of exits passed",
    "macs": "Mean multiply-adds (MACs), in millions",
}
POINTS: dict[str, dict[str, Any]] = {
    "certified": {"marker": "o", "ms": 8, "mec": "white", "mew": 0.8, "linestyle": "none", "zorder": 5},
    "full model": {"marker": "*", "ms": 13, "mec": "white", "mew": 0.5, "linestyle": "none", "zorder": 4},
    "oracle": {"marker": "X", "ms": 7, "linestyle": "none", "zorder": 3},
}
SINGLE_SETTING: dict[str, Any] = {"marker": "D", "ms": 5, "linestyle": "none", "zorder": 3}
ALWAYS_SHOWN = ("static", "confidence", "pcee")
MEANINGS = {
    "confidence": "leave when confident (confidence)",
    "pcee": "leave when likely to be right (pcee)",
    "pcee-ws": "likely to be right, smoothed (pcee-ws)",
    "confidence-scaled": "confident after scaling (confidence-scaled)",
    "entropy": "leave at low entropy (entropy)",
    "laplace": "confident under a Bayesian head (laplace)",
    "budgeted": "a set share leaves at each exit (budgeted)",
    "ensemble": "average the exits so far (ensemble)",
    "hybrid": "leave when confident and stable (hybrid)",
    "stability": "leave when three layers agree (stability)",
}
# Another policy matters if, over all costs, it is on average this far above the best of those always shown.
WORTH_SHOWING = 0.005
MOST_INSIDE = 6


def cost_axis(ax: Axes, frame: pd.DataFrame, x: str) -> pd.DataFrame:
    """Labels the axis, and returns `frame` with the column `x` in its unit."""
    require_choice("cost", x, COST_LABELS)
    ax.set_xlabel(COST_LABELS[x])
    if x == "cost":
        percent(ax.xaxis)
    in_millions = x == "macs" and frame[x].max() > 1e5
    if x == "macs" and not in_millions:
        ax.set_xlabel("Mean cost")
    return frame.assign(x=frame[x] / (1e6 if in_millions else 1))


def policies_that_matter(policies: pd.DataFrame) -> list[str]:
    """The plain cut, the two usual policies, the user's own, and the best of the rest if it is clearly better."""
    y, names = measure_in(policies), list(policies["policy"].unique())
    budgets = np.linspace(policies["cost"].min(), policies["cost"].max(), 100)

    def best_within_budgets(rows: pd.DataFrame) -> np.ndarray:
        return np.where(rows["cost"].to_numpy() <= budgets[:, None], rows[y], 0).max(axis=1, initial=0)

    usual = policies[policies["policy"].isin(ALWAYS_SHOWN)]
    shown = [name for name in names if name in ALWAYS_SHOWN or name not in LOOKS]
    if usual.empty:
        return names
    to_beat = best_within_budgets(usual)
    others = policies[policies["deployable"] & ~policies["policy"].isin(shown)]
    gains = {name: (best_within_budgets(rows) - to_beat).clip(0).mean() for name, rows in others.groupby("policy")}
    best = max(gains, key=lambda name: gains[name], default=None)
    return [*shown, best] if best and gains[best] > WORTH_SHOWING else shown


@plot("policies")
def frontier(
    policies: pd.DataFrame,
    ax: Axes,
    x: str = "cost",
    *,
    certified: pd.DataFrame | None = None,
    names: Sequence[str] | Literal["all"] | None = None,
    full_model: float | None = None,
) -> None:
    """Accuracy against cost, for each policy at every threshold. Without labels, it shows agreement.

    Parameters
    ----------
    policies : DataFrame
        From `tables.policies`.
    x : str
        `cost`, `mean_layers` or `macs`.
    certified : DataFrame, optional
        From `tables.certified`. Its policy is marked.
    names : sequence of str, or "all", optional
        The policies to draw. By default the plain cut, `confidence`, `pcee`, your own, and the best of the rest if
        it is clearly better than those.
    full_model : float, optional
        The full model's accuracy. By default that of `certified`, or else of the last layer.
    """
    y, policies = measure_in(policies), cost_axis(ax, policies, x)
    known = list(policies["policy"].unique())
    if isinstance(names, str):
        names = known if names == "all" else [names]
    shown = policies_that_matter(policies) if names is None else list(names)
    styles = looks(known)
    for name in shown:
        require_choice("policy", name, known)
        _draw_policy(ax, policies[policies["policy"] == name], y, styles[name], explained=len(shown) <= MOST_INSIDE)
    cuts = policies[policies["policy"] == "static"]
    marked = _certified_points(certified, policies, x, y)
    curves, must_show = (
        policies.loc[policies["policy"].isin(shown), y],
        [*marked[y], *marked.get(f"{y}_high", pd.Series()).dropna()],
    )
    if len(cuts):
        must_show.append(full := _full_level(cuts, marked, y, full_model))
        _mark_full_model(ax, cuts["x"].iloc[-1], full)
    floor = curves.min()
    if len(cuts) and x != "mean_layers":
        # Below the best of the cheapest cuts there is nothing to choose, and it would squeeze the rest.
        floor = cuts.loc[cuts["cost"] <= cuts["cost"].min() + 0.02, y].max()
    _measure_axis(ax, y, min([floor, *must_show]), max([curves.max(), *must_show]))
    _mark_certified(ax, marked, x, y)
    if len(shown) <= MOST_INSIDE:
        legend(ax, loc="lower right", frameon=True, edgecolor="none", framealpha=0.85)
    else:
        legend_beside(ax)


def _full_level(cuts: pd.DataFrame, certified: pd.DataFrame, y: str, accuracy: float | None) -> float:
    if y == "agreement":
        return 1.0
    if accuracy is not None:
        return accuracy
    return certified["full_accuracy"].iloc[0] if has_values(certified, "full_accuracy") else cuts[y].iloc[-1]


def _measure_axis(ax: Axes, y: str, bottom: float, top: float) -> None:
    """Leaves room above the curves, with no ticks in it, for the names of points."""
    span = max(top - bottom, 0.04)
    ax.set(ylabel=MEASURE_LABELS[y], ylim=(bottom - 0.1 * span, top + 0.22 * span), xlim=(0, None))
    percent(ax.yaxis)
    lowest, highest = max(0, bottom - 0.1 * span), min(1.001, top + 0.1 * span)
    ax.set_yticks([tick for tick in ax.get_yticks() if lowest <= tick <= highest])


def _draw_policy(ax: Axes, rows: pd.DataFrame, y: str, style: dict[str, Any], explained: bool) -> None:
    name = rows["policy"].iloc[0]
    label = MEANINGS.get(name, style["label"]) if explained else style["label"]
    if not rows["deployable"].all():
        label += " (not deployable)"
    shape = SINGLE_SETTING if len(rows) == 1 else {"marker": marker(rows) if name == "static" else "", "lw": 1.4}
    style = style | POINTS.get(name, shape) | {"label": label}
    ax.plot(rows["x"], rows[y], **style)


def _certified_points(certified: pd.DataFrame | None, policies: pd.DataFrame, x: str, y: str) -> pd.DataFrame:
    if certified is None or not has_values(certified, y):
        return pd.DataFrame({"x": [], y: []})
    if x == "macs":
        return certified.assign(x=certified["cost"] * (policies["x"] / policies["cost"]).max())
    return certified.assign(x=certified[x])


def _mark_full_model(ax: Axes, x: float, y: float) -> None:
    ax.axhline(y, color=BLACK, linestyle=":", lw=0.8, zorder=1)
    ax.plot(x, y, color=BLACK, **POINTS["full model"])
    _call_out(ax, f"full model\n{y:.1%}", (x, y), BLACK)


def _mark_certified(ax: Axes, points: pd.DataFrame, x: str, y: str) -> None:
    if len(points) != 1:
        if len(points):
            ax.plot(points["x"], points[y], color=RED, label="certified, at several targets", **POINTS["certified"])
        return
    point = points.iloc[0]
    ax.plot(point["x"], point[y], color=RED, **POINTS["certified"])
    if f"{y}_low" in point:
        ax.vlines(point["x"], point[f"{y}_low"], point[f"{y}_high"], color=RED, lw=2, zorder=4)
    spent = f"after {point[x]:.1f} exits" if x == "mean_layers" else f"for {point['cost']:.0%} of the compute"
    # The label keeps clear of the left edge, and of the full model's label on the right.
    across = point["x"] / ax.get_xlim()[1]
    text = f"certified {_promise(point)}\ngets {point[y]:.1%} {spent}"
    _call_out(ax, text, (point["x"], point[y]), RED, min(max(across, 0.27), 0.58))


def _promise(point: pd.Series) -> str:
    """The goal, so that the measured figure beside it is not taken for what was promised."""
    goal, target = point.get("goal", point.get("measure")), point["target"]
    if goal in SHARES:
        return f"for {level(target)} {goal}"
    if goal == BUDGET:
        return f"for a budget of {level(target)}"
    return f"to lose at most {100 * target:g} {'point' if target == 0.01 else 'points'}"


def _call_out(ax: Axes, text: str, point: tuple[float, float], colour: str, across: float | None = None) -> None:
    """Names a point from the top of the plot, where no curve runs. `across` is a share of the plot's width."""
    place = (point[0] if across is None else across * ax.get_xlim()[1], 0.9)
    line = {"arrowstyle": "-", "color": GREY, "lw": 0.6, "shrinkA": 0, "shrinkB": 5}
    ax.annotate(
        text, point, place, textcoords=("data", "axes fraction"), arrowprops=line,
        color=colour, weight="bold", size=8.5, ha="center", va="bottom",
    )  # fmt: skip
