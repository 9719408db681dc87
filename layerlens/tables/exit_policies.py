"""What each exit policy achieves and costs: at every threshold, and at one setting that is chosen on `cal`."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from layerlens.analysis.policies import POLICIES
from layerlens.analysis.sweep import THRESHOLDS, totals_at, totals_by_threshold
from layerlens.errors import LayerlensError, NotApplicable
from layerlens.planning.goals import ACCURACY, AGREEMENT
from layerlens.tables.measures import measure_for
from layerlens.tables.registry import Omissions, listed, table
from layerlens.trace import Trace
from layerlens.trace.fitted_policy import FittedPolicy, fit_policy
from layerlens.trace.full_model import full_predictions

Names = str | Iterable[str] | None


def outcomes(trace: Trace, name: str, split: str) -> tuple[pd.DataFrame, np.ndarray]:
    """One policy's rows, and the share of samples leaving at each exit in each row."""
    trace.required_rows(split)
    fitted = fit_policy(trace, name)
    return trace.cached((fitted, split), lambda: _outcomes(trace, fitted, split))


def _outcomes(trace: Trace, fitted: FittedPolicy, split: str) -> tuple[pd.DataFrame, np.ndarray]:
    rows, rules, thresholds, readings = trace.rows(split), fitted.rules, fitted.thresholds, fitted.trace.readings(split)
    flags = [readings.label_rank == 0, (readings.label_rank >= 0) & (readings.label_rank < 5)]
    flags.append(readings.prediction == full_predictions(trace, split))
    if (lengths := trace.lengths_in(split)) is not None:
        flags.append(np.broadcast_to(lengths / lengths.sum(), readings.prediction.shape))
    if fitted.has_threshold:
        totals = [totals_by_threshold(fitted.scores(rule, split), flags, thresholds) for rule in rules]
    else:
        totals = [totals_at(fitted.exits(rule, split), flags) for rule in rules]
    leaving, top1, top5, agreeing, *by_length = np.concatenate(totals, axis=1)
    shares, labelled = leaving / len(rows), trace.has_answer[rows].sum() or np.nan
    prices = np.repeat([trace.relative_costs(rule.heads) for rule in rules], len(thresholds), axis=0)
    accuracy, threshold = top1.sum(axis=1) / labelled, np.tile(thresholds, len(rules))
    cost = ((by_length[0] if by_length else shares) * prices).sum(axis=1)
    has_no_target = np.isnan(accuracy) | (thresholds is not THRESHOLDS)
    columns = {
        "policy": fitted.name,
        "threshold": threshold,
        "setting": np.repeat([float(rule.setting) for rule in rules], len(thresholds)),
        "accuracy": accuracy,
        "agreement": agreeing.sum(axis=1) / len(rows),
        "top5": top5.sum(axis=1) / labelled if trace.blocks else np.nan,
        "mean_layers": shares @ np.arange(1, len(trace.layers) + 1),
        "cost": cost,
        "macs": cost * (trace.costs.plain if trace.costs.unit in ("MACs", "imported") else np.nan),
        "target_met": pd.arrays.BooleanArray(accuracy >= threshold, has_no_target),
        "deployable": fitted.deployable,
        "samples": len(rows),
    }
    return pd.DataFrame(columns), shares


@table("policies", reads=tuple(kind.transform for kind in POLICIES.values() if kind.transform))
def policies(trace: Trace, *, policy: Names = None, split: str = "test") -> pd.DataFrame:
    """One row per policy and threshold. `target_met` says whether the accuracy reached the threshold.

    Parameters
    ----------
    trace : Trace
    policy : str, or several, optional
        By default, all.
    split : str
        `test`, or `cal` to see what the policies were fitted on.
    """
    omissions, frames = Omissions(), []
    for name in listed(policy, POLICIES):
        with omissions.attempt(name):
            frames.append(outcomes(trace, name, split)[0])
    return omissions.join(frames)


def exit_shares(trace: Trace, policy: Names) -> pd.DataFrame:
    """The rows of `exits`, of all samples together."""
    omissions, frames, layers = Omissions(), [], pd.Index(trace.layers)
    for name in listed(policy, POLICIES):
        with omissions.attempt(name):
            rows, shares = outcomes(trace, name, "test")
            keys = rows.loc[rows.index.repeat(len(layers)), ["policy", "threshold", "setting"]]
            layer = np.tile(np.arange(len(layers)), len(rows))
            frames.append(keys.assign(layer=layer, name=layers.take(layer), share=shares.ravel()))
    return omissions.join(frames)


def require_deployable(trace: Trace, name: str) -> None:
    if obstacle := fit_policy(trace, name).obstacle:
        raise NotApplicable(f"no setting is chosen for it, as it is not deployable: {obstacle}")


def best_on_cal(trace: Trace, name: str, allowed: str, order: list[str]) -> pd.DataFrame:
    """The `test` row of the policy's setting that is first in `order` among those `allowed` on `cal`, if any."""
    require_deployable(trace, name)
    on_cal = outcomes(trace, name, "cal")[0].assign(error=lambda rows: 1 - rows["accuracy"])
    best = on_cal.query(allowed).sort_values(order, kind="stable").head(1)
    chosen_by = {f"cal_{column}": best[column] for column in (ACCURACY, AGREEMENT, "cost")}
    return outcomes(trace, name, "test")[0].loc[best.index].assign(**chosen_by)


def operating_point(trace: Trace, name: str, max_drop: float) -> pd.DataFrame:
    """One row of `operating_points`, or none. Its index is its place among the policy's `outcomes`."""
    if not 0 <= max_drop <= 1:
        raise LayerlensError(f"max_drop is a fraction from 0 to 1, as 0.01 is for one point, but it is {max_drop}.")
    measure = measure_for(trace)
    floor = outcomes(trace, "static", "cal")[0][measure].iloc[-1] - max_drop - 1e-12
    return best_on_cal(trace, name, f"{measure} >= {floor}", ["cost"]).assign(measure=measure)


def operated(trace: Trace) -> list[str]:
    """The policies that get an operating point. A built-in one on a transform would cost another pass over `cal`."""
    return [
        name
        for name, kind in POLICIES.items()
        if kind.deployable and (kind.is_own or not kind.transform) and (trace.blocks or not kind.needs_logits)
    ]


@table("policies")
def operating_points(trace: Trace, *, max_drop: float = 0.01) -> pd.DataFrame:
    """One row per policy: its cheapest setting within `max_drop` of the last layer on `cal`, measured on `test`.

    `measure` says whether that is in accuracy or, without labels, in agreement.

    Parameters
    ----------
    trace : Trace
    max_drop : float
        How far below the last layer an operating point may lie on `cal`. 0.01 is one point.
    """
    trace.required_rows("cal")
    omissions, frames = Omissions(), []
    for name in operated(trace):
        with omissions.attempt(name):
            frames.append(operating_point(trace, name, max_drop))
    return omissions.join(frames)
