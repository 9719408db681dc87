"""The decision timeline: where predictions settle, and whether they settle on the truth."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from layerlens.analysis.calibration import group_mean
from layerlens.analysis.decisions import count_flips, decide, depth_band
from layerlens.tables.registry import by_layer, listed, table
from layerlens.trace import Trace
from layerlens.trace.full_model import full_predictions

WINDOWS = (1, 2, 3, 4)
BANDS = ("early", "mid", "late")
FLIP_METRICS = ("flips", "first_flip", "max_run", "earliest_final", "earliest_correct")

Windows = int | Iterable[int] | None


def _if_labelled(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return values if (labels >= 0).all() else np.where(labels >= 0, values, np.nan)


def _decided(trace: Trace, k: int) -> pd.DataFrame:
    def compute() -> pd.DataFrame:
        predictions, labels = trace.readings("test").prediction, trace.labels[trace.rows("test")]
        found = decide(predictions, labels, k)
        prediction = predictions[found.layer, np.arange(len(labels))]
        needing_labels = {"ecsl": found.ecsl, "awf": found.awf, "correct": prediction == labels}
        return pd.DataFrame(
            {"k": k, "label": labels, "decision_layer": found.layer, "stable": found.stable, "prediction": prediction}
            | {"agrees": prediction == full_predictions(trace, "test")}
            | {name: _if_labelled(values, labels) for name, values in needing_labels.items()}
        )

    return trace.cached(("decisions", k), compute)


@table("decisions")
def decisions(trace: Trace, *, k: Windows = None) -> pd.DataFrame:
    """One row per sample and window k. `prediction`, `agrees` and `correct` are those at the decision layer."""
    ids = pd.DataFrame({"sample_id": trace.ids[trace.rows("test")]})
    return pd.concat([ids.join(_decided(trace, window)) for window in listed(k, WINDOWS)], ignore_index=True)


@table("decisions")
def flips(trace: Trace) -> pd.DataFrame:
    """One row per sample."""
    rows = trace.rows("test")
    found = vars(count_flips(trace.readings("test").prediction, trace.labels[rows]))
    frame = pd.DataFrame(
        {"sample_id": trace.ids[rows], "label": trace.labels[rows]} | {m: found[m] for m in FLIP_METRICS}
    )
    return frame.assign(earliest_correct=_if_labelled(found["earliest_correct"], trace.labels[rows]))


@table("decisions")
def decision_summary(trace: Trace, *, k: Windows = None) -> pd.DataFrame:
    """One row per window k. `sbw` is the share of decisions that are wrong.

    `agreement` is the share that are the full model's prediction.
    """
    rows = []
    for window in listed(k, WINDOWS):
        decided = _decided(trace, window)
        layer = decided["decision_layer"].to_numpy()
        bands = np.bincount(depth_band(layer, len(trace.layers)), minlength=len(BANDS)) / len(layer)
        rows.append(
            {"k": window, "mean": layer.mean(), "median": np.median(layer), "sd": layer.std()}
            | {"never_stable": 1 - decided["stable"].mean(), **dict(zip(BANDS, bands, strict=True))}
            | {"agreement": decided["agrees"].mean()}
            | {"sbw": 1 - decided["correct"].mean(), "ecsl": decided["ecsl"].mean(), "awf": decided["awf"].mean()}
        )
    return pd.DataFrame(rows)


@table("decisions")
def decision_layers(trace: Trace, *, k: Windows = None) -> pd.DataFrame:
    """One row per window k and layer: the share deciding there, and their `sbw` and `agreement`, or NaN if none."""
    depth, frames = len(trace.layers), []

    def shares(layer: pd.Series) -> np.ndarray:
        return np.bincount(layer.astype(int), minlength=depth) / (len(layer) or np.nan)

    for window in listed(k, WINDOWS):
        decided = _decided(trace, window)
        labelled, share = decided[decided["label"] >= 0], shares(decided["decision_layer"])
        frame = by_layer(
            trace,
            band=np.array(BANDS)[depth_band(np.arange(depth), depth)],
            count=np.bincount(decided["decision_layer"], minlength=depth),
            share=share,
            cumulative=share.cumsum(),
            agreement=group_mean(decided["decision_layer"].to_numpy(), decided["agrees"].to_numpy(float), depth),
            sbw=1 - group_mean(labelled["decision_layer"].to_numpy(), labelled["correct"].to_numpy(float), depth),
            ecsl_share=shares(labelled["ecsl"]),
            awf_share=shares(labelled["awf"]),
        )
        frame.insert(0, "k", window)
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


@table("decisions")
def flip_summary(trace: Trace) -> pd.DataFrame:
    """One row per column of `flips`."""
    values = flips(trace)[list(FLIP_METRICS)].dropna(axis="columns", how="all")
    summary = pd.DataFrame({"mean": values.mean(), "median": values.median(), "sd": values.std(ddof=0)})
    return summary.rename_axis("metric").reset_index()


@table("decisions")
def decision_classes(trace: Trace, *, k: Windows = None) -> pd.DataFrame:
    """One row per window k and class, with the means over its samples. `accuracy` is the last layer's."""
    trace.required_rows("test", labelled=True)
    per_sample = flips(trace)[list(FLIP_METRICS)].assign(accuracy=trace.readings("test").label_rank[-1] == 0)
    frames = []
    for window in listed(k, WINDOWS):
        decided = _decided(trace, window).join(per_sample).loc[lambda rows: rows["label"] >= 0]
        decided = decided.assign(never_stable=~decided["stable"], sbw=1.0 - decided["correct"])
        groups = decided.groupby(["k", "label"])
        means = groups[["accuracy", "decision_layer", "never_stable", "sbw", "ecsl", "awf", *FLIP_METRICS]].mean()
        frames.append(groups.size().to_frame("samples").join(means).reset_index())
    frame = pd.concat(frames, ignore_index=True)
    frame.insert(2, "class", np.array(trace.classes)[frame["label"]])
    return frame
