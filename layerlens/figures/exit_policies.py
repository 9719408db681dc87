"""Plots of exit policies, for one run or several."""

from collections.abc import Sequence
from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes

from layerlens.errors import require_choice
from layerlens.figures.names import short, short_names
from layerlens.figures.style import (
    BLACK,
    BLUE,
    COLOURS,
    GREY,
    MAX_CLASSES,
    OWN_COLOURS,
    RED,
    dots,
    layer_axis,
    legend,
    legend_beside,
    looks,
    marker,
    name_rows,
    percent,
    plot,
    rows_with,
    with_own,
    worst_of,
)
from layerlens.figures.tradeoff import COST_LABELS, POINTS, cost_axis
from layerlens.tables.measures import has_values, measure_in

WITH_TARGET = ("confidence", "confidence-scaled", "laplace", "pcee", "pcee-ws")


@plot("policies")
def target_accuracy(policies: pd.DataFrame, ax: Axes, names: Sequence[str] | None = None) -> None:
    """Accuracy against the threshold. Below the diagonal, a policy misses the target that its threshold states."""
    styles = looks(policies["policy"])
    shown = with_own(policies, "policy", WITH_TARGET) if names is None else policies[policies["policy"].isin(names)]
    shown = shown.dropna(subset="target_met")
    low, high = shown["accuracy"].min(), shown["accuracy"].max()
    margin = max(0.02, 0.08 * (high - low))
    ax.fill_between([0, 1], 0, [0, 1], color=GREY, alpha=0.15, lw=0, label="target missed")
    for name, rows in shown.groupby("policy", sort=False):
        ax.plot(rows["threshold"], rows["accuracy"], **styles[name])
    percent(ax.xaxis, ax.yaxis)
    ax.set(xlabel="Threshold, or target accuracy", ylabel="Accuracy", xlim=(0, 1), ylim=(low - margin, high + margin))
    legend_beside(ax)


@plot("targets")
def targets(aimed: pd.DataFrame, ax: Axes, metric: str = "surplus") -> None:
    """Against the target: the `surplus` of test accuracy or agreement over it, or the `cost`."""
    measure, styles = measure_in(aimed), looks(aimed["policy"])
    aimed = aimed.assign(surplus=100 * (aimed[measure] - aimed["target"]))
    shown = with_own(aimed, "policy", ("confidence", "pcee", "static", "certified"))
    # A target that a cut meets at next to no cost needs no policy, and would squeeze the rest.
    free = aimed.loc[(aimed["policy"] == "static") & (aimed["cost"] <= aimed["cost"].min() + 0.02), "target"]
    if (hard := shown[shown["target"] >= free.max()])["target"].nunique() > 5:
        shown = hard
    for name, rows in shown.groupby("policy", sort=False):
        ax.plot(rows["target"], rows[metric], **styles[name] | POINTS.get(name, {}))
    percent(ax.xaxis)
    ax.set_xlabel(f"Target {measure}")
    if metric == "surplus":
        low, high = ax.get_ylim()
        ax.set(ylabel="Points above the target", ylim=(bottom := min(low, -0.12 * high), high))
        ax.axhspan(bottom, 0, color=GREY, alpha=0.15, lw=0, label="target missed")
    else:
        ax.set_ylabel("Share of the full model's compute" if metric == "cost" else COST_LABELS[metric])
        percent(ax.yaxis)
    legend(ax)


def against_reference(pairs: pd.DataFrame, against: str | None = None) -> pd.DataFrame:
    """The rows against one policy: by default `confidence`, or failing that the first."""
    usual = "confidence" if (pairs["against"] == "confidence").any() else pairs["against"].iloc[0]
    return rows_with(pairs, "against", against or usual)


@plot("policy_differences")
def policy_differences(pairs: pd.DataFrame, ax: Axes, metric: str | None = None, *, against: str | None = None) -> None:
    """Each policy's `accuracy`, `agreement` or `cost` less another's, with 95% intervals from the same resamples.

    By default it shows accuracy, or without labels agreement, against `confidence`.
    """
    metric = metric or ("accuracy" if has_values(pairs, "accuracy_difference") else "agreement")
    require_choice("metric", metric, ("accuracy", "agreement", "cost"))
    rows, styles, column = against_reference(pairs, against), looks(pairs["policy"]), f"{metric}_difference"
    places = name_rows(ax, [styles[name]["label"] for name in rows["policy"]])
    in_points = 100 * rows[[column, f"{column}_low", f"{column}_high"]]
    dots(ax, in_points, column, places, [styles[name]["color"] for name in rows["policy"]])
    ax.axvline(0, color=BLACK, lw=0.8)
    ax.set_xlabel(f"Difference in {metric.replace('cost', 'compute')}, in points")
    ax.set_title(f"Against {styles[rows['against'].iloc[0]]['label']}", parse_math=False)


def _worst_hit(classes: pd.DataFrame) -> pd.DataFrame:
    return classes.drop_duplicates("label").sort_values("change", kind="stable").head(MAX_CLASSES)


@plot("certified_classes")
def change_by_class(classes: pd.DataFrame, ax: Axes) -> None:
    """Each class's change in accuracy under the certified policy. Of many classes, those that lose most."""
    shown = _worst_hit(classes)
    places = name_rows(ax, short_names(shown["class"]), shown["samples"])
    ax.barh(places, 100 * shown["change"], 0.7, color=[RED if change < 0 else BLUE for change in shown["change"]])
    if has_values(shown, "change_low"):
        ax.hlines(places, 100 * shown["change_low"], 100 * shown["change_high"], color=BLACK, lw=0.8)
    ax.axvline(0, color=BLACK, lw=0.8)
    ax.use_sticky_edges = False
    ax.set_xlabel("Change in accuracy, in points")
    ax.set_title(worst_of(len(shown), classes["label"].nunique(), "classes", "that lose most"))


@plot("certified_classes")
def exits_by_class(classes: pd.DataFrame, ax: Axes) -> None:
    """The share of each class that leaves at each exit. Of many classes, those that lose most."""
    shown = _worst_hit(classes)
    shares = classes.pivot(index="label", columns="layer", values="share").loc[shown["label"]]
    image = ax.imshow(shares, cmap="Blues", vmin=0, aspect="auto")
    percent(ax.figure.colorbar(image, ax=ax, label="Share leaving").ax.yaxis)
    name_rows(ax, short_names(shown["class"]), shown["samples"])
    layer_axis(ax, classes)
    ax.set(xlabel="Exit", xlim=(-0.5, shares.shape[1] - 0.5))
    ax.set_title(worst_of(len(shown), classes["label"].nunique(), "classes", "that lose most"))
    ax.grid(False)


@plot("exits")
def exit_shares(exits: pd.DataFrame, ax: Axes, policy: str = "confidence") -> None:
    """The share of samples that leave at each layer, at every threshold."""
    rows = rows_with(exits, "policy", policy)
    varied = "threshold" if rows["threshold"].notna().any() else "setting"
    shares = rows.fillna({varied: 0}).pivot_table(index=varied, columns="layer", values="share")
    mesh = ax.pcolormesh(shares.columns, shares.index, shares, cmap="Blues", vmin=0, vmax=1, rasterized=True)
    percent(ax.figure.colorbar(mesh, ax=ax, label="Share leaving").ax.yaxis)
    layer_axis(ax, rows)
    ax.set(ylabel=varied.capitalize(), title=short(policy))
    ax.grid(False)


@plot("compare_policies")
def model_comparison(policies: pd.DataFrame, ax: Axes, x: str = "macs", policy: str = "pcee") -> None:
    """Each model's error against `macs` or `mean_layers`: under `policy`, cut at each exit, and with the oracle."""
    policies = cost_axis(ax, policies, x).assign(error=1 - policies["accuracy"])
    models = policies.groupby("model", sort=False)
    labels = short_names(policies["model"].unique(), 30)
    for (_model, rows), label, colour in zip(models, labels, cycle([*COLOURS[:-1], *OWN_COLOURS])):
        swept, cuts, oracle = (rows[rows["policy"] == name] for name in (policy, "static", "oracle"))
        low, high = (swept["error"] + side * swept["accuracy_sd"] for side in (-1, 1))
        ax.fill_between(swept["x"], low, high, color=colour, alpha=0.2, lw=0)
        ax.plot(swept["x"], swept["error"], color=colour, label=label)
        ax.plot(cuts["x"], cuts["error"], ":", marker=marker(cuts, "s"), color=colour, lw=0.8)
        ax.plot(oracle["x"], oracle["error"], color=colour, **POINTS["oracle"])
    for marks, label in (("-", short(policy)), ("s:", "cut short at one layer"), ("X", "oracle (not deployable)")):
        ax.plot([], [], marks, color=GREY, label=label)
    if x == "macs":
        front = policies[policies["pareto"]]
        ax.plot(front["x"], front["error"], ".", color=BLACK, ms=2, label="best of any policy")
    percent(ax.yaxis)
    ax.set_ylabel("Error")
    legend_beside(ax)
