"""What a certified policy does on the `test` split, which played no part in planning it."""

from typing import Any

import numpy as np
import pandas as pd

from layerlens.errors import NotApplicable, some
from layerlens.planning.chance import chance_warning
from layerlens.planning.classes import keeps_classes
from layerlens.planning.goals import ACCURACY, AGREEMENT, BUDGET, SHARES
from layerlens.planning.policy import Policy, planned_for
from layerlens.planning.scoring import mean_cost
from layerlens.planning.standards import LABELS, MODEL, judged_by
from layerlens.planning.times import timed_at
from layerlens.tables.breakdown import breakdown
from layerlens.tables.registry import by_layer, table
from layerlens.trace import Trace
from layerlens.trace.full_model import agrees, full_model_words, with_classifier


def _outcome(trace: Trace, policy: Policy | None) -> tuple[Trace, Policy, pd.DataFrame]:
    """The trace up to the full model, the policy, and a row for each `test` sample."""
    if (policy := policy or planned_for(trace)) is None:
        raise NotApplicable("the run has no policy. Make one with `layerlens plan`")
    if chance_warning(trace):
        raise NotApplicable("the model is at chance")
    exits, labels = policy.exits(trace, "test"), trace.labels[trace.rows("test")]
    trace, taken = with_classifier(timed_at(trace, policy.batch_size) or trace), (exits, np.arange(len(exits)))
    correct = _correct(trace)
    columns = {"label": labels, "layer": exits, "accuracy": correct[taken], "full_accuracy": correct[-1]}
    return trace, policy, pd.DataFrame(columns | {"agreement": agrees(trace, "test")[taken]})


def _correct(trace: Trace) -> np.ndarray:
    """Per layer and `test` sample: 1, 0, or NaN where there is no label."""
    rank = trace.readings("test").label_rank
    return np.where(trace.has_answer[trace.rows("test")], rank == 0, np.nan)


def best_plain_cut(trace: Trace, rival: Policy | np.ndarray) -> int | None:
    """The cheapest layer to cut at that meets a policy's goal on `cal`, or does as well as these exits there.

    Exits are matched in accuracy, or in agreement if `cal` has no labels. A policy's rival must keep the classes too.
    """
    trace = with_classifier(trace)
    if isinstance(rival, Policy):
        standard, costs = rival.standard, trace.costs_in(rival.cost_unit)
    else:
        standard, costs = LABELS if len(trace.rows("cal", labelled=True)) else MODEL, trace.costs
    if not len((judged := judged_by(trace, standard)).rows):
        return None
    score = judged.right.mean(axis=1)
    price = costs.cuts()
    if isinstance(rival, Policy) and rival.goal.kind != BUDGET:
        score = np.where(keeps_classes(judged.answers, judged.right, rival.class_drop), score, -np.inf)
    if not isinstance(rival, Policy):
        exits = rival[np.isin(trace.rows("cal"), judged.rows)]
        floor = judged.right[exits, np.arange(len(exits))].mean()
    elif rival.goal.kind == BUDGET:
        floor = score[price <= rival.goal.value].max(initial=0) or np.inf
    else:
        floor = rival.goal.value if rival.goal.kind in SHARES else score[-1] - rival.goal.value
    return int(np.where(score >= floor, price, np.inf).argmin()) if score.max() >= floor else None


@table("policies", when=planned_for)
def certified(trace: Trace, policy: Policy | None = None) -> pd.DataFrame:
    """One row. `planned_cost` is in the policy's own unit, and `cut_` columns are the best plain cut's.

    The columns from `cal_samples` on are the Policy's, and `notes` says in words what limited the plan.
    """
    trace, policy, samples = _outcome(trace, policy)
    planned, exits, lengths = trace.costs_in(policy.cost_unit), samples["layer"], trace.lengths_in("test")
    row: dict[str, Any] = {"goal": policy.goal.kind, "target": policy.goal.value, "confidence": policy.goal.confidence}
    row |= {"promise": policy.promise, "measure": AGREEMENT if policy.standard == MODEL else ACCURACY}
    for name in (ACCURACY, AGREEMENT):
        values = samples[name].to_numpy(float)
        estimate = breakdown(trace, None).parts.share(values == 1, ~np.isnan(values))
        row |= {column: value.item() for column, value in estimate.columns(name).items()}
    row |= {"full_model": full_model_words(trace)}
    row |= {"full_accuracy": samples["full_accuracy"].mean(), "mean_layers": exits.mean() + 1}
    row |= {"cost": mean_cost(trace.costs, policy.layers, exits, lengths), "cost_unit": policy.cost_unit}
    row |= {"planned_cost": mean_cost(planned, policy.layers, exits, lengths)}
    row |= dict.fromkeys(("cut_layer", "cut_accuracy", "cut_agreement", "cut_cost"), np.nan)
    if (cut := best_plain_cut(trace, policy)) is not None:
        row |= {"cut_layer": cut, "cut_accuracy": pd.Series(_correct(trace)[cut]).mean()}
        row |= {"cut_agreement": agrees(trace, "test")[cut].mean(), "cut_cost": planned.cut_at(cut)}
    row |= {"cal_samples": policy.cal_samples, "draws": policy.draws, "certifying_samples": policy.samples}
    row |= {"class_drop": policy.class_drop, "guarded_class": policy.guarded_class, "lost_class": policy.lost_class}
    row |= {"small_classes": some(policy.small_classes) if policy.small_classes else None}
    row |= {"batch_size": policy.batch_size, "disagreement_bound": policy.disagreement_bound}
    row |= {"notes": " ".join(policy.notes)}
    return pd.DataFrame([row | {"cal_from_one_source": bool(trace.provenance.get("cal_from_one_source"))}])


@table("policies", when=planned_for)
def certified_exits(trace: Trace, policy: Policy | None = None) -> pd.DataFrame:
    """One row per exit that the policy keeps: the share that leaves there, its accuracy and its agreement."""
    trace, policy, samples = _outcome(trace, policy)
    share = np.bincount(samples["layer"], minlength=len(trace.layers)) / len(samples)
    means = samples.groupby("layer")[[ACCURACY, AGREEMENT]].mean()
    return by_layer(trace, share=share).join(means).iloc[list(policy.layers)].reset_index(drop=True)


@table("policies", when=planned_for)
def certified_classes(trace: Trace, policy: Policy | None = None) -> pd.DataFrame:
    """One row per class and kept exit: the share of the class that leaves there. The accuracies are the class's."""
    trace, policy, samples = _outcome(trace, policy)
    trace.required_rows("test", labelled=True)
    known = samples.dropna()
    classes = known.groupby("label")[["accuracy", "full_accuracy"]].mean()
    labelled = breakdown(trace, None).parts.among(samples["label"].to_numpy() >= 0)
    by_class = labelled.divided(classes.index.get_indexer(known["label"]), len(classes))
    change = by_class.change(known["full_accuracy"].to_numpy() == 1, known["accuracy"].to_numpy() == 1)
    classes = classes.assign(**change.columns("change"), samples=by_class.sizes)
    shares = pd.crosstab(known["label"], known["layer"], normalize="index").reindex(columns=policy.layers, fill_value=0)
    frame = shares.stack().rename("share").reset_index().join(classes, on="label")
    frame.insert(1, "class", np.array(trace.classes)[frame["label"]])
    frame.insert(3, "name", np.array(trace.layers)[frame["layer"]])
    return frame
