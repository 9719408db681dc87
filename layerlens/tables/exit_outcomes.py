"""Exit policies sample by sample, each at one setting: whom they serve, and whether they really differ."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np
import pandas as pd

from layerlens.analysis.uncertainty import Bootstrap, percentiles
from layerlens.errors import NotApplicable
from layerlens.planning.policy import planned_for
from layerlens.tables.breakdown import Breakdown, breakdown
from layerlens.tables.calibration import resampling
from layerlens.tables.certificate import certified
from layerlens.tables.exit_policies import Names, exit_shares, operated, operating_point, require_deployable
from layerlens.tables.registry import Omissions, by_layer, listed, table
from layerlens.trace import Trace
from layerlens.trace.fitted_policy import fit_policy
from layerlens.trace.folder.latency import CERTIFIED
from layerlens.trace.full_model import full_predictions, with_classifier

COMPARED = ("accuracy", "agreement", "cost")


@dataclass(frozen=True)
class _Taken:
    """Per `test` sample: the `layer` of `trace` that it leaves at, and that exit's cost."""

    name: str
    trace: Trace
    layer: np.ndarray
    cost: np.ndarray
    threshold: float = np.nan
    setting: float = np.nan

    @cached_property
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
    elif len(fitted.rules) == 1 and threshold is not None:
        rule, level = fitted.rules[0], threshold if fitted.has_threshold else np.nan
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
            if policy is None and name != CERTIFIED:
                require_deployable(trace, name)
            found.append(_certified(trace) if name == CERTIFIED else _at_one_setting(trace, name, threshold, max_drop))
    return found, Omissions() if policy is None and found else omissions


@table("policies")
def exits(
    trace: Trace, *, policy: Names = None, by: str | None = None, threshold: float | None = None, max_drop: float = 0.01
) -> pd.DataFrame:
    """One row per policy, threshold and layer: the share of samples that leave there.

    With `by`, which is `class` or a column of the metadata, there is a row per value too, and each policy has one
    setting, as in `exits_by`.

    Parameters
    ----------
    trace : Trace
    policy : str, or several, optional
        By default, all.
    by : str, optional
        `class`, `prediction` or a column of the metadata, to divide the samples by.
    threshold : float, optional
        Only this one, for the policies that take one.
    max_drop : float
        How far below the last layer an operating point may lie on `cal`. 0.01 is one point.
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

    Parameters
    ----------
    trace : Trace
    by : str
        `class`, `prediction` or a column of the metadata.
    policy : str, or several, optional
        By default the run's `certified` policy, if it has one, and those of `operating_points`.
    threshold : float, optional
        For the policies that take one. By default each is at its operating point, which is chosen on all of `cal`.
    max_drop : float
        As for `operating_points`.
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


@table("policies")
def policy_differences(
    trace: Trace, *, policy: Names = None, threshold: float | None = None, max_drop: float = 0.01, seed: int = 0
) -> pd.DataFrame:
    """One row per ordered pair of policies: `policy` less `against`, with intervals from the same resamples.

    Parameters
    ----------
    trace : Trace
    policy : several str, optional
        By default, those of `operating_points`. `certified` is the run's own.
    threshold, max_drop
        As for `exits_by`.
    seed : int
        Decides the resamples.
    """
    found, omissions = _taken(trace, policy, threshold, max_drop, with_certified=False)
    if len(found) < 2:
        raise NotApplicable(next(iter(omissions.values()), "it needs two policies"))
    rows, weights = trace.rows("test"), _weights(trace)
    everyone = Bootstrap(trace.ids[rows], breakdown(trace, None).parts.units, seed)
    labels, full = trace.labels[rows], full_predictions(trace, "test")
    labelled = labels >= 0

    def resampled(taken: _Taken) -> np.ndarray:
        """For each of COMPARED: its value, and then how far each resample moves it."""
        right, agrees = (taken.prediction == labels)[labelled], taken.prediction == full
        cost = np.mean(taken.cost * weights)
        moved = [np.append(agrees.mean(), everyone.errors(agrees))]
        moved.append(np.append(cost, everyone.errors((taken.cost - cost) * weights)))
        accuracy = np.append(right.mean(), resampling(trace, seed).errors(right)) if len(right) else moved[0] * np.nan
        return np.array([accuracy, *moved])

    pairs = []
    for (one, ours), (other, theirs) in permutations([(taken, resampled(taken)) for taken in found], 2):
        row = {"policy": one.name, "threshold": one.threshold, "setting": one.setting, "against": other.name}
        row |= {"against_threshold": other.threshold, "against_setting": other.setting}
        row |= {"samples": len(rows), "labelled": int(labelled.sum())}
        for name, moved in zip(COMPARED, ours - theirs, strict=True):
            low, high = moved[0] + percentiles(moved[1:], 2.5, 97.5)
            row |= {f"{name}_difference": moved[0], f"{name}_difference_low": low, f"{name}_difference_high": high}
        pairs.append(row)
    return omissions.join([pd.DataFrame(pairs)])
