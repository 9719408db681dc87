"""For each target accuracy, or without labels each target agreement: what each way of aiming at it achieves."""

from contextlib import suppress

import numpy as np
import pandas as pd

from layerlens.analysis.policies import POLICIES
from layerlens.analysis.sweep import THRESHOLDS
from layerlens.errors import NotApplicable
from layerlens.planning.certify import NotCertified, certify
from layerlens.planning.goals import ACCURACY, Goal
from layerlens.tables.certificate import certified
from layerlens.tables.exit_policies import outcomes
from layerlens.tables.measures import measure_for
from layerlens.tables.registry import Omissions, table
from layerlens.trace import Trace
from layerlens.trace.fitted_policy import fit_policy

AS_PUBLISHED = ("pcee", "pcee-ws")
TUNED = ("confidence", "hybrid", "budgeted", "static")
PLANS, CONFIDENCE = 6, 0.95
COLUMNS = ["policy", "target", "threshold", "setting", "accuracy", "agreement", "mean_layers", "cost"]
OF_CERTIFIED = ["promise", "seed", "accuracy_low", "accuracy_high", "agreement_low", "agreement_high"]


@table("policies")
def targets(trace: Trace, *, seed: int = 0) -> pd.DataFrame:
    """One row per policy and target that it can aim at.

    PCEE takes the target as its threshold, `certified` is planned for a few of the targets, and the others
    take their cheapest setting that reaches the target on `cal`. `measure` names the column that is aimed at.
    Only the `certified` rows have a `promise`.
    """
    trace.required_rows("test")
    measure = measure_for(trace)
    on_cal = outcomes(trace, "static", "cal")[0][measure]
    levels = THRESHOLDS[(on_cal.min() - 0.01 <= THRESHOLDS) & (on_cal.max() + 0.01 >= THRESHOLDS)]
    frames = [
        outcomes(trace, name, "test")[0].assign(target=lambda rows: rows["threshold"]).loc[np.isin(THRESHOLDS, levels)]
        for name in AS_PUBLISHED
        if measure == ACCURACY
    ]
    omissions = Omissions()
    for name in (*TUNED, *(name for name, kind in POLICIES.items() if kind.is_own and kind.deployable)):
        with omissions.attempt(name):
            frames.append(_tuned(trace, name, measure, levels))
    # Closer together near the top, where targets are usually set.
    places = (len(levels) - 1) * (1 - np.geomspace(0.07, 0.9, PLANS))
    for level in levels[np.unique(places.astype(int))]:
        if 0 < level < 1:
            with suppress(NotCertified, NotApplicable):
                policy = certify(trace, Goal(measure, float(level), CONFIDENCE), "macs", seed)
                row = certified(trace, policy)
                frames.append(row.assign(policy="certified", threshold=np.nan, setting=np.nan, seed=seed))
    frame = omissions.join([part.filter([*COLUMNS, *OF_CERTIFIED]) for part in frames])
    frame = frame.reindex(columns=[*COLUMNS, *OF_CERTIFIED]).astype({"promise": object, "seed": "Int64"})
    frame["promise"] = frame["promise"].fillna("").astype(str)
    return frame.assign(measure=measure, target_met=frame[measure] >= frame["target"])


def _tuned(trace: Trace, name: str, measure: str, levels: np.ndarray) -> pd.DataFrame:
    if obstacle := fit_policy(trace, name).obstacle:
        raise NotApplicable(f"it is not deployable, as {obstacle}")
    cal, test = (outcomes(trace, name, split)[0] for split in ("cal", "test"))
    reaches = cal[measure].to_numpy() >= levels[:, None]
    cheapest = np.where(reaches, cal["cost"], np.inf).argmin(axis=1)
    return test.iloc[cheapest].assign(target=levels)[reaches.any(axis=1)]
