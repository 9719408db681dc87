"""What a certified policy does on the `test` split, which played no part in planning it."""

from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.calibration import group_mean
from layerlens.analysis.uncertainty import wilson_interval
from layerlens.errors import NotApplicable
from layerlens.planning.chance import chance_warning
from layerlens.planning.goals import ACCURACY, BUDGET
from layerlens.planning.policy import Policy, planned_for
from layerlens.planning.scoring import mean_cost
from layerlens.tables.registry import by_layer, table
from layerlens.trace import Trace
from layerlens.trace.full_model import full_model_words, with_classifier


def _outcome(trace: Trace, policy: Policy | None) -> tuple[Trace, Policy, pd.DataFrame]:
    """The trace up to the full model, the policy, and a row for each `test` sample."""
    if (policy := policy or planned_for(trace)) is None:
        raise NotApplicable("the run has no policy. Make one with `layerlens plan`")
    if chance_warning(trace):
        raise NotApplicable("the model is at chance")
    exits, labels = policy.exits(trace, "test"), trace.labels[trace.rows("test")]
    trace = with_classifier(trace)
    correct = np.where(labels >= 0, trace.readings("test").label_rank == 0, np.nan)
    right = correct[exits, np.arange(len(exits))]
    return (
        trace,
        policy,
        pd.DataFrame({"label": labels, "layer": exits, "accuracy": right, "full_accuracy": correct[-1]}),
    )


def best_plain_cut(trace: Trace, rival: Policy | np.ndarray) -> int | None:
    """The cheapest layer to cut at that meets a policy's goal on `cal`, or the accuracy of these exits there."""
    known = trace.has_answer[trace.rows("cal")]
    if not known.any():
        return None
    correct = trace.readings("cal").label_rank == 0
    accuracy = correct[:, known].mean(axis=1)
    costs = trace.costs_in(rival.cost_unit) if isinstance(rival, Policy) else trace.costs
    price = np.array([costs.cut_at(layer) for layer in range(len(trace.layers))])
    if not isinstance(rival, Policy):
        floor = correct[rival, np.arange(len(rival))][known].mean()
    elif rival.goal.kind == BUDGET:
        floor = accuracy[price <= rival.goal.value].max(initial=0) or np.inf
    else:
        floor = rival.goal.value if rival.goal.kind == ACCURACY else accuracy[-1] - rival.goal.value
    return int(np.where(accuracy >= floor, price, np.inf).argmin()) if accuracy.max() >= floor else None


@table("policies", when=planned_for)
def certified(trace: Trace, policy: Policy | None = None) -> pd.DataFrame:
    """One row. `planned_cost` is in the policy's own unit, and `cut_` columns are the best plain cut's."""
    trace, policy, samples = _outcome(trace, policy)
    planned = trace.costs_in(policy.cost_unit)
    accuracy, cut = samples["accuracy"].mean(), best_plain_cut(trace, policy)
    low, high = wilson_interval(accuracy, max(1, samples["accuracy"].count()))
    readings = trace.readings("test", labelled=True)
    row: dict[str, Any] = {"goal": policy.goal.kind, "target": policy.goal.value, "confidence": policy.goal.confidence}
    row |= {"promise": policy.promise, "accuracy": accuracy, "accuracy_low": low, "accuracy_high": high}
    row |= {"full_model": full_model_words(trace)}
    row |= {"full_accuracy": samples["full_accuracy"].mean(), "mean_layers": samples["layer"].mean() + 1}
    row |= {"cost": mean_cost(trace.costs, policy.layers, samples["layer"]), "cost_unit": policy.cost_unit}
    row |= {"planned_cost": mean_cost(planned, policy.layers, samples["layer"])}
    row |= {"cut_layer": np.nan, "cut_accuracy": np.nan, "cut_cost": np.nan}
    if cut is not None and readings.label_rank.size:
        row |= {
            "cut_layer": cut,
            "cut_accuracy": (readings.label_rank[cut] == 0).mean(),
            "cut_cost": planned.cut_at(cut),
        }
    return pd.DataFrame([row])


@table("policies", when=planned_for)
def certified_exits(trace: Trace, policy: Policy | None = None) -> pd.DataFrame:
    """One row per exit that the policy keeps: the share that leaves there, and its accuracy."""
    trace, policy, samples = _outcome(trace, policy)
    depth, known = len(trace.layers), samples.dropna()
    share = np.bincount(samples["layer"], minlength=depth) / len(samples)
    accuracy = group_mean(known["layer"].to_numpy(), known["accuracy"].to_numpy(), depth)
    return by_layer(trace, share=share, accuracy=accuracy).iloc[list(policy.layers)].reset_index(drop=True)


@table("policies", when=planned_for)
def certified_classes(trace: Trace, policy: Policy | None = None) -> pd.DataFrame:
    """One row per class and kept exit: the share of the class that leaves there. The accuracies are the class's."""
    trace, policy, samples = _outcome(trace, policy)
    trace.required_rows("test", labelled=True)
    known = samples.dropna()
    classes = known.groupby("label")[["accuracy", "full_accuracy"]].mean()
    classes = classes.assign(
        change=classes["accuracy"] - classes["full_accuracy"], samples=known["label"].value_counts()
    )
    shares = pd.crosstab(known["label"], known["layer"], normalize="index").reindex(columns=policy.layers, fill_value=0)
    frame = shares.stack().rename("share").reset_index().join(classes, on="label")
    frame.insert(1, "class", np.array(trace.classes)[frame["label"]])
    frame.insert(3, "name", np.array(trace.layers)[frame["layer"]])
    return frame
