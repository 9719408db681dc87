"""Accuracy, agreement and calibration, layer by layer."""

import numpy as np
import pandas as pd

from layerlens.analysis.calibration import Binning, Reliability, assign_bins
from layerlens.analysis.calibration import reliability as binned
from layerlens.analysis.estimates import Parts
from layerlens.analysis.noise import estimate_binned
from layerlens.analysis.softmax import Readings
from layerlens.analysis.uncertainty import Bootstrap
from layerlens.errors import NotApplicable
from layerlens.tables.breakdown import breakdown
from layerlens.tables.registry import Omissions, by_layer, table
from layerlens.trace import RegressionTrace, Trace
from layerlens.trace.full_model import agrees

ECE_COLUMNS = ("ece", "ece_low", "ece_high", "ece_floor")
SCALED_COLUMNS = (*ECE_COLUMNS, "mce", "brier", "nll", "confidence")


def tested(trace: Trace) -> Readings:
    trace.required_rows("test", labelled=True)
    return trace.readings("test", labelled=True)


def resampling(trace: Trace, seed: int = 0) -> Bootstrap:
    """The bootstrap of the labelled `test` samples. It serves the transforms of the trace too."""
    rows = trace.required_rows("test", labelled=True)
    return trace.cached(("bootstrap", seed), lambda: Bootstrap(trace.ids[rows], _labelled(trace).units, seed))


def _labelled(trace: Trace) -> Parts:
    return breakdown(trace, None).parts.among(trace.has_answer[trace.rows("test")])


def diagrams(readings: Readings, bins: int = 15, binning: Binning = "width") -> list[Reliability]:
    layers = zip(readings.confidence, readings.label_rank == 0, strict=True)
    return [binned(confidence, correct, bins, binning=binning) for confidence, correct in layers]


def metrics(readings: Readings, bins: int = 15, binning: Binning = "width") -> dict[str, np.ndarray]:
    each = diagrams(readings, bins, binning)
    return {
        "accuracy": (readings.label_rank == 0).mean(axis=1),
        "top5": np.where(np.isnan(readings.label_logprob), np.nan, readings.label_rank < 5).mean(axis=1),
        "confidence": readings.confidence.mean(axis=1),
        "ece": np.array([diagram.ece for diagram in each]),
        "mce": np.array([diagram.mce for diagram in each]),
        "brier": readings.brier.mean(axis=1, dtype=float),
        "nll": -readings.label_logprob.mean(axis=1, dtype=float),
    }


def ece_columns(
    confidence: np.ndarray,
    correct: np.ndarray,
    bootstrap: Bootstrap,
    bins: int,
    binning: Binning,
    with_floor: bool = True,
) -> dict[str, np.ndarray]:
    """Each layer's ECE, with its interval and its noise floor. The arrays have shape (layers, samples)."""
    estimates = [
        estimate_binned(sure, right, assign_bins(sure, bins, binning)[1], bootstrap, with_floor)
        for sure, right in zip(confidence, correct, strict=True)
    ]
    return dict(zip(ECE_COLUMNS, np.transpose(estimates), strict=True))


def _measured(trace: Trace, bootstrap: Bootstrap, bins: int, binning: Binning) -> dict[str, np.ndarray]:
    def compute() -> dict[str, np.ndarray]:
        readings = tested(trace)
        noise = ece_columns(readings.confidence, readings.label_rank == 0, bootstrap, bins, binning)
        return metrics(readings, bins, binning) | noise

    return trace.cached(("measured", bootstrap.seed, bins, binning), compute)


@table("calibration", regression=True, reads=("scaled",))
def layers(
    trace: Trace | RegressionTrace, *, bins: int = 15, binning: Binning = "width", seed: int = 0
) -> pd.DataFrame:
    """One row per layer. `_scaled` columns are after temperature scaling, fitted on `cal`.

    With no labels, it has only the cost, the mean confidence and the agreement with the full model.

    Parameters
    ----------
    trace : Trace or RegressionTrace
    bins : int
        How many bins the ECE has.
    binning : str
        `width` for bins of equal width, or `mass` for bins of equally many samples.
    seed : int
        Decides the resamples behind the intervals, and the simulation behind the noise floor.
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
    frame = frame.assign(**breakdown(trace, None).parts.share(agrees(trace, "test")).columns("agreement"))
    if is_unlabelled:
        return frame.assign(confidence=trace.readings("test").confidence.mean(axis=1))
    readings, bootstrap = tested(trace), resampling(trace, seed)
    frame = frame.assign(**_measured(trace, bootstrap, bins, binning), temperature=np.nan, temperature_at_bound=False)
    frame = frame.assign(**_labelled(trace).share(readings.label_rank == 0).columns("accuracy"))
    frame["nll_low"], frame["nll_high"] = bootstrap.interval(-readings.label_logprob)
    omissions, scaled = Omissions(), {}
    with omissions.attempt("temperature scaling"):
        frame["temperature"] = [fit.temperature for fit in trace.temperatures()]
        frame["temperature_at_bound"] = [fit.at_bound for fit in trace.temperatures()]
        scaled = _measured(trace.scaled(), bootstrap, bins, binning)
    return omissions.join([frame.assign(**{_when_scaled(name): scaled.get(name, np.nan) for name in SCALED_COLUMNS})])


def _when_scaled(column: str) -> str:
    """`ece_low` becomes `ece_scaled_low`."""
    measure, separator, end = column.partition("_")
    return f"{measure}_scaled{separator}{end}"


@table("calibration")
def reliability(trace: Trace, *, bins: int = 15, binning: Binning = "width", seed: int = 0) -> pd.DataFrame:
    """One row per layer and bin, with a 95% band on its accuracy. An empty bin has count 0 and NaN means.

    Parameters
    ----------
    trace, bins, binning, seed
        As for `layers`.
    """
    readings, samples, rows = tested(trace), _labelled(trace), []
    for confidence, correct in zip(readings.confidence, readings.label_rank == 0, strict=True):
        edges, index = assign_bins(confidence, bins, binning)
        parts = samples.divided(index, bins)
        own = {"lower": edges[:-1], "upper": edges[1:], "count": parts.sizes, "confidence": parts.means(confidence)}
        rows.append({"bin": np.arange(bins), **own, **parts.share(correct).columns("accuracy")})
    measured = _measured(trace, resampling(trace, seed), bins, binning)
    frame = by_layer(trace).loc[lambda each: each.index.repeat(bins)].reset_index(drop=True)
    return frame.assign(
        **{name: np.concatenate([row[name] for row in rows]) for name in rows[0]},
        **{name: np.repeat(measured[name], bins) for name in ECE_COLUMNS},
    )


@table("calibration", when=lambda trace: trace.baseline)
def baseline(trace: Trace, *, bins: int = 15, binning: Binning = "width", seed: int = 0) -> pd.DataFrame:
    """One row: the model's own classifier.

    Parameters
    ----------
    trace, bins, binning, seed
        As for `layers`.
    """
    if trace.baseline is None:
        raise NotApplicable("the classes are not the model's own")
    rows = trace.required_rows("test", labelled=True)
    confidence, correct = trace.baseline.confidence[rows], trace.baseline.prediction[rows] == trace.labels[rows]
    error = ece_columns(confidence[None], correct[None], resampling(trace, seed), bins, binning)
    return pd.DataFrame({"samples": [len(rows)], **_labelled(trace).share(correct).columns("accuracy"), **error})


@table("calibration", when=lambda trace: "history" in trace.provenance)
def training(trace: Trace) -> pd.DataFrame:
    """One row per epoch and layer, for a network from `layerlens train`."""
    if "history" not in trace.provenance:
        raise NotApplicable("the model was not trained by layerlens")
    return pd.DataFrame(trace.provenance["history"])
