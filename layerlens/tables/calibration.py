"""Accuracy, agreement and calibration, layer by layer."""

import numpy as np
import pandas as pd

from layerlens.analysis import calibration
from layerlens.analysis.calibration import Binning, Reliability
from layerlens.analysis.softmax import Readings
from layerlens.analysis.uncertainty import wilson_interval
from layerlens.errors import NotApplicable
from layerlens.tables.registry import Omissions, by_layer, table
from layerlens.trace import RegressionTrace, Trace
from layerlens.trace.full_model import agrees

SCALED_COLUMNS = ("ece", "mce", "brier", "nll", "confidence")


def tested(trace: Trace) -> Readings:
    trace.required_rows("test", labelled=True)
    return trace.readings("test", labelled=True)


def diagrams(readings: Readings, bins: int = 15, binning: Binning = "width") -> list[Reliability]:
    layers = zip(readings.confidence, readings.label_rank == 0, strict=True)
    return [calibration.reliability(confidence, correct, bins, binning=binning) for confidence, correct in layers]


def metrics(readings: Readings, bins: int = 15, binning: Binning = "width") -> dict[str, np.ndarray]:
    binned = diagrams(readings, bins, binning)
    return {
        "accuracy": (readings.label_rank == 0).mean(axis=1),
        "top5": np.where(np.isnan(readings.label_logprob), np.nan, readings.label_rank < 5).mean(axis=1),
        "confidence": readings.confidence.mean(axis=1),
        "ece": np.array([diagram.ece for diagram in binned]),
        "mce": np.array([diagram.mce for diagram in binned]),
        "brier": readings.brier.mean(axis=1, dtype=float),
        "nll": -readings.label_logprob.mean(axis=1, dtype=float),
    }


@table("calibration", regression=True, reads=("scaled",))
def layers(trace: Trace | RegressionTrace, *, bins: int = 15, binning: Binning = "width") -> pd.DataFrame:
    """One row per layer. `_scaled` columns are after temperature scaling, fitted on `cal`.

    With no labels, it has only the cost, the mean confidence and the agreement with the full model.
    """
    is_unlabelled = isinstance(trace, Trace) and not len(trace.rows("test", labelled=True))
    rows = trace.required_rows("test", labelled=not is_unlabelled)
    frame = by_layer(trace, cost=trace.relative_costs(), samples=len(rows))
    if shapes := trace.provenance.get("shapes"):
        frame["shape"] = [" x ".join(map(str, shape)) for shape in shapes]
    if isinstance(trace, RegressionTrace):
        error, variance = (trace.mean[:, rows] - trace.targets[rows], trace.variance[:, rows] + trace.noise[:, None])
        nll = (np.log(2 * np.pi * variance) + error**2 / variance).mean(axis=1) / 2
        rmse, mae = np.sqrt((error**2).mean(axis=1)), np.abs(error).mean(axis=1)
        return frame.assign(rmse=rmse, mae=mae, nll=nll, noise_sd=np.sqrt(trace.noise))
    agreeing = agrees(trace, "test")
    frame["agreement"] = agreement = agreeing.mean(axis=1)
    frame["agreement_low"], frame["agreement_high"] = wilson_interval(agreement, agreeing.shape[1])
    if is_unlabelled:
        return frame.assign(confidence=trace.readings("test").confidence.mean(axis=1))
    frame = frame.assign(**metrics(tested(trace), bins, binning), temperature=np.nan, temperature_at_bound=False)
    frame["accuracy_low"], frame["accuracy_high"] = wilson_interval(frame["accuracy"].to_numpy(), len(rows))
    omissions, scaled = Omissions(), {}
    with omissions.attempt("temperature scaling"):
        frame["temperature"] = [fit.temperature for fit in trace.temperatures()]
        frame["temperature_at_bound"] = [fit.at_bound for fit in trace.temperatures()]
        scaled = metrics(tested(trace.scaled()), bins, binning)
    return omissions.join([frame.assign(**{f"{name}_scaled": scaled.get(name, np.nan) for name in SCALED_COLUMNS})])


@table("calibration")
def reliability(trace: Trace, *, bins: int = 15, binning: Binning = "width") -> pd.DataFrame:
    """One row per layer and bin. An empty bin has count 0 and NaN means."""
    binned = diagrams(tested(trace), bins, binning)
    frame = by_layer(trace).loc[lambda rows: rows.index.repeat(bins)].reset_index(drop=True)
    return frame.assign(
        bin=np.tile(np.arange(bins), len(binned)),
        lower=np.concatenate([diagram.edges[:-1] for diagram in binned]),
        upper=np.concatenate([diagram.edges[1:] for diagram in binned]),
        **{name: np.concatenate([getattr(d, name) for d in binned]) for name in ("count", "confidence", "accuracy")},
        ece=np.repeat([diagram.ece for diagram in binned], bins),
    )


@table("calibration", when=lambda trace: trace.baseline)
def baseline(trace: Trace, *, bins: int = 15, binning: Binning = "width") -> pd.DataFrame:
    """One row: the model's own classifier."""
    if trace.baseline is None:
        raise NotApplicable("the classes are not the model's own")
    rows = trace.required_rows("test", labelled=True)
    correct = trace.baseline.prediction[rows] == trace.labels[rows]
    error = calibration.ece(trace.baseline.confidence[rows], correct, bins, binning=binning)
    return pd.DataFrame({"samples": [len(rows)], "accuracy": correct.mean(), "ece": error})


@table("calibration", when=lambda trace: "history" in trace.provenance)
def training(trace: Trace) -> pd.DataFrame:
    """One row per epoch and layer, for a network from `layerlens train`."""
    if "history" not in trace.provenance:
        raise NotApplicable("the model was not trained by layerlens")
    return pd.DataFrame(trace.provenance["history"])
