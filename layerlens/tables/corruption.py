"""How a run holds up on corrupted images, with heads, temperatures and policies left as they were."""

from collections.abc import Callable

import pandas as pd

from layerlens.errors import NotApplicable
from layerlens.tables.calibration import layers
from layerlens.tables.exit_policies import policies
from layerlens.tables.registry import table
from layerlens.tables.timeline import decision_summary
from layerlens.trace import Trace


def _against_clean(trace: Trace, rows_of: Callable[[Trace], pd.DataFrame], compared: list[str]) -> pd.DataFrame:
    if not (corrupted := trace.corrupted()):
        raise NotApplicable("the run has no corrupted images. Add them with `layerlens extract --corrupt`")
    clean, frames = rows_of(trace), []
    for other in corrupted.values():
        frame = rows_of(other)
        frame = frame.assign(**{f"{name}_change": frame[name] - clean[name] for name in compared})
        frame.insert(0, "corruption", other.provenance["corruption"]["kind"])
        frame.insert(1, "severity", other.provenance["corruption"]["severity"])
        frames.append(frame.assign(target_met_clean=clean["target_met"]) if "target_met" in clean else frame)
    return pd.concat(frames, ignore_index=True)


@table("calibration", when=Trace.corrupted)
def robustness(trace: Trace) -> pd.DataFrame:
    """One row per corruption, severity and layer. Each `_change` is corrupted minus clean."""
    trace.required_rows("test", labelled=True)
    compared = ["accuracy", "ece", "ece_scaled", "nll"]
    return _against_clean(trace, lambda each: layers(each)[["layer", "name", *compared]], compared)


@table("decisions", when=Trace.corrupted)
def robustness_decisions(trace: Trace) -> pd.DataFrame:
    """One row per corruption, severity and window k."""

    def rows_of(each: Trace) -> pd.DataFrame:
        return decision_summary(each).rename(columns={"mean": "decision_layer"})[["k", *compared]]

    compared = ["decision_layer", "never_stable", "sbw", "settled_layer", "settled_wrong"]
    return _against_clean(trace, rows_of, compared)


@table("policies", when=Trace.corrupted)
def robustness_policies(trace: Trace) -> pd.DataFrame:
    """One row per corruption, severity, policy and threshold, with whether the target is still met."""
    return _against_clean(trace, policies, ["accuracy", "agreement", "mean_layers", "cost"])
