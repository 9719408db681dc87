"""Exit policies sample by sample, each at one setting: whom they serve, and whether they really differ."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from layerlens.errors import NotApplicable
from layerlens.planning.policy import planned_for
from layerlens.tables.breakdown import Breakdown, breakdown
from layerlens.tables.certificate import certified
from layerlens.tables.exit_policies import Names, exit_shares, operated, operating_point
from layerlens.tables.registry import Omissions, by_layer, listed, table
from layerlens.trace import Trace
from layerlens.trace.fitted_policy import fit_policy
from layerlens.trace.folder.latency import CERTIFIED
from layerlens.trace.full_model import full_predictions, with_classifier


@dataclass(frozen=True)
class _Taken:
    """Per `test` sample: the `layer` of `trace` that it leaves at, and that exit's cost."""

    name: str
    trace: Trace
    layer: np.ndarray
    cost: np.ndarray
    threshold: float = np.nan
    setting: float = np.nan

    @property
    def prediction(self) -> np.ndarray:
        return self.trace.readings("test").prediction[self.layer, np.arange(len(self.layer))]

    def keyed(self, frame: pd.DataFrame) -> pd.DataFrame:
        keys = {"policy": self.name, "threshold": self.threshold, "setting": self.setting}
        return pd.DataFrame({**keys, **frame})


def _certified(trace: Trace) -> _Taken:
    certified(trace)  # It refuses a run with no policy, or none that is worth measuring.
    policy, longer = planned_for(trace), with_classifier(trace)
    assert policy
    layer = policy.exits(trace, "test")
    return _Taken(CERTIFIED, longer, layer, longer.relative_costs(policy.layers)[layer])


def _at_one_setting(trace: Trace, name: str, threshold: float | None, max_drop: float) -> _Taken:
    fitted = fit_policy(trace, name)
    if len(fitted.rules) == 1 and not fitted.has_threshold and not fitted.deployable:
        rule, level = fitted.rules[0], np.nan
    elif len(fitted.rules) == 1 and fitted.has_threshold and threshold is not None:
        rule, level = fitted.rules[0], threshold
    elif len(point := operating_point(trace, name, max_drop)):
        rule, level = fitted.rules[point.index[0] // len(fitted.thresholds)], point["threshold"].item()
    else:
        raise NotApplicable(f"no setting of it stays within {max_drop:g} of the last layer on `cal`")
    layer = fitted.exits(rule, "test", level)
    return _Taken(name, fitted.trace, layer, trace.relative_costs(rule.heads)[layer], level, float(rule.setting))


def _taken(
    trace: Trace, policy: Names, threshold: float | None, max_drop: float, *, with_certified: bool
) -> tuple[list[_Taken], Omissions]:
    """A policy that was not asked for by name is passed over in silence: `operating_points` speaks for it."""
    usual = [*([CERTIFIED] if with_certified and planned_for(trace) else []), *operated(trace)]
    omissions, found = Omissions(), []
    for name in listed(policy, usual):
        with omissions.attempt(name):
            found.append(_certified(trace) if name == CERTIFIED else _at_one_setting(trace, name, threshold, max_drop))
    return found, Omissions() if policy is None and found else omissions


@table("policies")
def exits(
    trace: Trace, *, policy: Names = None, by: str | None = None, threshold: float | None = None, max_drop: float = 0.01
) -> pd.DataFrame:
    """One row per policy, threshold and layer: the share of samples that leave there.

    With `by`, which is `class` or a column of the metadata, there is a row per value too, and each policy has one
    setting, as in `exits_by`.
    """
    if by is None:
        frame = exit_shares(trace, policy)
        if threshold is None:
            return frame
        return frame[frame["threshold"].isna() | np.isclose(frame["threshold"], threshold)].reset_index(drop=True)
    divided = breakdown(trace, by)

    def rows_of(taken: _Taken) -> pd.DataFrame:
        leaves = taken.layer == np.arange(len(taken.trace.layers))[:, None]
        sizes, shares = np.repeat(divided.parts.sizes, len(leaves)), divided.parts.share(leaves).columns("share")
        return taken.keyed(divided.frame(by_layer(taken.trace), samples=sizes, **shares))

    found, omissions = _taken(trace, policy, threshold, max_drop, with_certified=True)
    return omissions.join([rows_of(taken) for taken in found])


@table("policies")
def exits_by(
    trace: Trace, by: str, *, policy: Names = None, threshold: float | None = None, max_drop: float = 0.01
) -> pd.DataFrame:
    """One row per policy and class, or value of a metadata column: what its samples lose, and what they cost.

    The run's certified policy comes first. The others are at `threshold` if that is given, and else at their
    operating points within `max_drop`, which are chosen on all of `cal`.
    """
    found, omissions = _taken(trace, policy, threshold, max_drop, with_certified=True)
    return omissions.join([_served(trace, breakdown(trace, by), taken) for taken in found])


def _weights(trace: Trace) -> np.ndarray:
    """How much each `test` sample counts in a mean cost."""
    lengths = trace.lengths_in("test")
    return np.ones(len(trace.rows("test"))) if lengths is None else lengths / lengths.mean()


def _served(trace: Trace, divided: Breakdown, taken: _Taken) -> pd.DataFrame:
    parts, labels, full = divided.parts, trace.labels[trace.rows("test")], full_predictions(trace, "test")
    prediction, labelled = taken.prediction, labels >= 0
    frame = divided.frame(
        samples=parts.sizes,
        labelled=parts.among(labelled).sizes,
        **parts.share(prediction == labels, labelled).columns("accuracy"),
        full_accuracy=parts.share(full == labels, labelled).value,
        **parts.change(full == labels, prediction == labels, labelled).columns("change"),
        **parts.share(prediction == full).columns("agreement"),
        **parts.mean(taken.layer + 1).within(1, len(taken.trace.layers)).columns("mean_layers"),
        **parts.ratio(taken.cost, _weights(trace)).within(0, np.inf).columns("cost"),
    )
    return taken.keyed(frame)
