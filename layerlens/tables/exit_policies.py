"""What each exit policy achieves and costs, at every threshold."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from layerlens.analysis.policies import POLICIES
from layerlens.analysis.sweep import THRESHOLDS, totals_by_exit
from layerlens.errors import require_choice
from layerlens.planning.goals import ACCURACY, AGREEMENT
from layerlens.tables.measures import measure_for
from layerlens.tables.registry import Omissions, listed, table
from layerlens.trace import Trace
from layerlens.trace.full_model import full_predictions

Names = str | Iterable[str] | None


def outcomes(trace: Trace, name: str, split: str) -> tuple[pd.DataFrame, np.ndarray]:
    """One policy's rows, and the share of samples leaving at each exit in each row."""
    require_choice("policy", name, POLICIES)
    return trace.cached(("policy", name, split), lambda: _outcomes(trace, name, split))


def _outcomes(trace: Trace, name: str, split: str) -> tuple[pd.DataFrame, np.ndarray]:
    kind, rows = POLICIES[name], trace.required_rows(split)
    if kind.needs_logits:
        trace.require_logits()
    rules = trace.rules(name)
    readings = (getattr(trace, kind.transform)() if kind.transform else trace).readings(split)
    flags = [readings.label_rank == 0, (readings.label_rank >= 0) & (readings.label_rank < 5)]
    flags.append(readings.prediction == full_predictions(trace, split))
    if (lengths := trace.lengths_in(split)) is not None:
        flags.append(np.broadcast_to(lengths / lengths.sum(), readings.prediction.shape))
    totals = [totals_by_exit(rule.score(readings), flags) for rule in rules]
    leaving, top1, top5, agreeing, *by_length = np.concatenate(totals, axis=1)
    shares, labelled = leaving / len(rows), trace.has_answer[rows].sum() or np.nan
    thresholds = THRESHOLDS if kind.has_threshold else np.array([np.nan])
    prices = np.repeat([trace.relative_costs(rule.heads) for rule in rules], len(thresholds), axis=0)
    frame = pd.DataFrame(
        {
            "policy": name,
            "threshold": np.tile(thresholds, len(rules)),
            "setting": np.repeat([float(rule.setting) for rule in rules], len(thresholds)),
            "accuracy": top1.sum(axis=1) / labelled,
            "agreement": agreeing.sum(axis=1) / len(rows),
            "top5": top5.sum(axis=1) / labelled if trace.blocks else np.nan,
            "mean_layers": shares @ np.arange(1, len(trace.layers) + 1),
            "cost": ((by_length[0] if by_length else shares) * prices).sum(axis=1),
        }
    )
    met = (frame["accuracy"] >= frame["threshold"]).astype("boolean")
    undefined = frame[["accuracy", "threshold"]].isna().any(axis=1)
    macs = frame["cost"] * (trace.costs.plain if trace.costs.unit in ("MACs", "imported") else np.nan)
    return frame.assign(macs=macs, target_met=met.mask(undefined), deployable=kind.deployable), shares


@table("policies", reads=tuple(kind.transform for kind in POLICIES.values() if kind.transform))
def policies(trace: Trace, *, policy: Names = None, split: str = "test") -> pd.DataFrame:
    """One row per policy and threshold. `target_met` says whether the accuracy reached the threshold."""
    omissions, frames = Omissions(), []
    for name in listed(policy, POLICIES):
        with omissions.attempt(name):
            frames.append(outcomes(trace, name, split)[0])
    return omissions.join(frames)


@table("policies")
def exits(trace: Trace, *, policy: Names = None) -> pd.DataFrame:
    """One row per policy, threshold and layer: the share of samples that leave there."""
    omissions, frames = Omissions(), []
    for name in listed(policy, POLICIES):
        with omissions.attempt(name):
            rows, shares = outcomes(trace, name, "test")
            keys = rows.loc[rows.index.repeat(len(trace.layers)), ["policy", "threshold", "setting"]]
            layer = np.tile(np.arange(len(trace.layers)), len(rows))
            frames.append(keys.assign(layer=layer, name=np.array(trace.layers)[layer], share=shares.ravel()))
    return omissions.join(frames)


def best_on_cal(trace: Trace, name: str, allowed: str, order: list[str]) -> pd.DataFrame:
    """The `test` row of the policy's setting that is first in `order` among those `allowed` on `cal`, if any."""
    on_cal = outcomes(trace, name, "cal")[0].assign(error=lambda rows: 1 - rows["accuracy"])
    best = on_cal.query(allowed).sort_values(order, kind="stable").head(1)
    chosen_by = {f"cal_{column}": best[column] for column in (ACCURACY, AGREEMENT, "cost")}
    return outcomes(trace, name, "test")[0].loc[best.index].assign(**chosen_by)


@table("policies")
def operating_points(trace: Trace, *, max_drop: float = 0.01) -> pd.DataFrame:
    """One row per policy: its cheapest setting within `max_drop` of the last layer on `cal`, measured on `test`.

    `measure` says whether that is in accuracy or, without labels, in agreement.
    """
    measure = measure_for(trace)
    floor = outcomes(trace, "static", "cal")[0][measure].iloc[-1] - max_drop - 1e-12
    # A policy on a transform would cost another pass over the logits of `cal`.
    names = [
        name
        for name, kind in POLICIES.items()
        if kind.deployable and not kind.transform and (trace.blocks or not kind.needs_logits)
    ]
    omissions, frames = Omissions(), []
    for name in names:
        with omissions.attempt(name):
            frames.append(best_on_cal(trace, name, f"{measure} >= {floor}", ["cost"]).assign(measure=measure))
    return omissions.join(frames)
