"""Several runs at once: seeds of one setting as mean and sd, the Pareto front, and large against small."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from layerlens.analysis.policies import POLICIES
from layerlens.errors import NotApplicable
from layerlens.files.access import digest
from layerlens.tables.calibration import layers, tested
from layerlens.tables.exit_policies import best_on_cal, policies
from layerlens.tables.registry import Omissions
from layerlens.trace import Trace

# Traces, or lists of them under names of the caller's choosing.
Runs = Sequence[Trace] | Mapping[str, Sequence[Trace]]

SEED_IN_NAME = re.compile(r"[-_.]?seed[-_=]?\d+|[-_.](s|run)?\d$", re.IGNORECASE)


def group_seeds(runs: Runs) -> dict[str, list[Trace]]:
    """Runs by model name. Seeds share a group if all else that is recorded about them is the same."""
    if isinstance(runs, Mapping):
        return {name: list(traces) for name, traces in runs.items()}
    groups: dict[str, list[Trace]] = {}
    for position, trace in enumerate(runs):
        groups.setdefault(_setting(trace, position), []).append(trace)
    models = [traces[0].provenance.get("model") for traces in groups.values()]
    named: dict[str, list[Trace]] = {}
    for number, (model, traces) in enumerate(zip(models, groups.values(), strict=True), 1):
        name = model if model and models.count(model) == 1 else _folder_name(traces, model or f"run {number}")
        named[f"{name} ({number})" if name in named else name] = traces
    return named


def _folder_name(traces: Sequence[Trace], otherwise: str) -> str:
    folder = traces[0].path.resolve().name if traces[0].path else otherwise
    return SEED_IN_NAME.sub("", folder) or otherwise if len(traces) > 1 else folder


def _setting(trace: Trace, position: int) -> str:
    recorded = trace.provenance
    training = {key: value for key, value in recorded.get("training", {}).items() if key not in ("seed", "data")}
    kept = ("model", "probe", "data", "train_samples", "preprocessing", "precision", "corruption", "transforms")
    # Weights that layerlens did not train say nothing of how they differ, so their folders' names must.
    name = SEED_IN_NAME.sub("", trace.path.resolve().name) if trace.path else position
    identity = training or name
    return digest([recorded.get(key) for key in kept], identity, trace.layers, trace.classes, trace.costs.stages)


def _over_seeds(
    runs: Runs, rows_of: Callable[[Trace], pd.DataFrame], keys: list[str], values: list[str]
) -> pd.DataFrame:
    omissions, frames = Omissions(), []
    for name, traces in group_seeds(runs).items():
        with omissions.attempt(name):
            groups = pd.concat(map(rows_of, traces)).groupby(keys, sort=False, dropna=False)
            frame = pd.concat([groups.size().rename("runs"), groups[values].mean()], axis=1)
            frames.append(pd.concat([frame, groups[values].std().add_suffix("_sd")], axis=1).reset_index())
            frames[-1].insert(0, "model", name)
            frames[-1]["samples"] = min(len(t.rows("test", labelled=True)) or len(t.rows("test")) for t in traces)
    return omissions.join(frames)


def compare_layers(runs: Runs) -> pd.DataFrame:
    """One row per model and layer: means over its seeds, and their sample sd, which is NaN for one run.

    `held_out` is a hash of the ids of the samples that the model was measured on.
    """
    keys = ["layer", "name"]
    values = ["cost", "accuracy", "agreement", "top5", "ece", "nll", "temperature", "ece_scaled", "nll_scaled"]
    frame = _over_seeds(runs, lambda trace: layers(trace).reindex(columns=keys + values), keys, values)
    return frame.assign(
        held_out=frame["model"].map({name: _held_out(each) for name, each in group_seeds(runs).items()})
    )


def _held_out(traces: Sequence[Trace]) -> str:
    return digest(sorted({str(name) for trace in traces for name in trace.ids[trace.rows("test")]}))


def compare_policies(runs: Runs) -> pd.DataFrame:
    """One row per model, policy and threshold. `pareto` marks the deployable rows that no other beats in
    both accuracy and `macs`, among the models with the same classes and unit of cost."""
    keys = ["policy", "threshold", "setting", "deployable"]
    frame = _over_seeds(runs, _labelled_policies, keys, ["accuracy", "top5", "mean_layers", "cost", "macs"])
    frame["target_met"] = (frame["accuracy"] >= frame["threshold"]).astype("boolean").mask(frame["threshold"].isna())
    arena = frame["model"].map({name: _arena(traces[0]) for name, traces in group_seeds(runs).items()})
    ranked = frame[frame["deployable"]].assign(price=frame["macs"].fillna(frame["mean_layers"]), arena=arena)
    ranked = ranked.sort_values(["price", "accuracy"], ascending=[True, False], kind="stable")
    best_before = ranked.groupby("arena")["accuracy"].transform(lambda column: column.cummax().shift(fill_value=-1))
    frame["pareto"] = frame.index.isin(ranked.index[ranked["accuracy"] > best_before])
    return frame


def _labelled_policies(trace: Trace) -> pd.DataFrame:
    """Each model's agreement is with itself, so it cannot rank models."""
    trace.required_rows("test", labelled=True)
    return policies(trace)


def _arena(trace: Trace) -> str:
    return digest(trace.classes, trace.costs.unit)


def equal_cost(runs: Runs) -> pd.DataFrame:
    """One row per small model, larger model and policy: the larger one's accuracy with exits, at no more
    than the plain small one's cost. Each threshold, and the `chosen` policy, is picked on `cal`."""
    frames = []
    for (small_name, small), (large_name, large) in permutations(group_seeds(runs).items(), 2):
        budget, comparable = small[0].costs.plain, _arena(small[0]) == _arena(large[0])
        if not comparable or small[0].costs.unit == "layers" or budget >= large[0].costs.plain:
            continue
        values = ["threshold", "setting", "accuracy", "mean_layers", "macs", "cal_accuracy"]
        frame = _over_seeds({large_name: large}, lambda trace: _within(trace, budget), ["policy"], values)  # noqa: B023
        if len(frame := frame[frame["runs"] == len(large)].drop(columns=["threshold_sd", "setting_sd"])):
            full = pd.Series([(tested(trace).label_rank[-1] == 0).mean() for trace in small])
            frames.append(
                frame.assign(
                    chosen=np.arange(len(frame)) == frame["cal_accuracy"].argmax(),
                    within_budget=frame["macs"] <= budget,
                    small_model=small_name,
                    small_macs=budget,
                    small_accuracy=full.mean(),
                    small_accuracy_sd=full.std(),
                    gain=frame["accuracy"] - full.mean(),
                )
            )
    if not frames:
        raise NotApplicable(
            "it needs a small and a large model with the same classes, and an exit that is cheap enough"
        )
    return pd.concat(frames, ignore_index=True)


def _within(trace: Trace, budget: float) -> pd.DataFrame:
    trace.required_rows("cal", labelled=True)
    trace.required_rows("test", labelled=True)
    omissions, frames = Omissions(), []
    for name in (name for name, kind in POLICIES.items() if kind.deployable):
        with omissions.attempt(name):
            frames.append(best_on_cal(trace, name, f"macs <= {budget}", ["error", "cost"]))
    return omissions.join(frames)


COMPARISONS = {function.__name__: function for function in (compare_layers, compare_policies, equal_cost)}
