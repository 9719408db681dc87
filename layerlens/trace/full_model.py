"""What "the full model" means for a trace: the user's own classifier wherever its predictions are known."""

from dataclasses import replace

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.analysis.softmax import Readings
from layerlens.trace.classification import Trace

CLASSIFIER = "classifier"
FULL_MODEL, LAST_PROBE = "the full model", "the last probe"


def full_model_words(trace: Trace) -> str:
    """What to call the last layer of `with_classifier(trace)`."""
    has_classifier = trace.baseline or trace.provenance.get("probe") in (None, "own")
    return FULL_MODEL if has_classifier else LAST_PROBE


def last_layer_words(trace: Trace) -> str:
    """What to call the last layer of `trace` itself, which may be a probe that stands beside the full model."""
    return full_model_words(trace) if with_classifier(trace) is trace else LAST_PROBE


def full_predictions(trace: Trace, split: str) -> np.ndarray:
    """What the full model predicts for each sample of a split. Agreement is the share of answers equal to these."""
    return with_classifier(trace).readings(split).prediction[-1]


def agrees(trace: Trace, split: str) -> np.ndarray:
    """Where, in (layers, samples), the prediction is the full model's."""
    return trace.readings(split).prediction == full_predictions(trace, split)


def with_classifier(trace: Trace) -> Trace:
    """`trace`, unless it ends in a probe and has the classifier's predictions. Then those are one more layer.

    That is so after the paper's probes, and in version 1 runs. The longer trace has no logits.
    """
    baseline = trace.baseline
    if baseline is None or trace.provenance.get("last_layer") == CLASSIFIER:
        return trace

    def readings(split: str) -> Readings:
        rows = trace.rows(split)
        prediction, labels, unknown = baseline.prediction[rows], trace.labels[rows], np.full(len(rows), np.nan)
        rank = np.where(labels < 0, -1, prediction != labels)
        own = Readings(prediction, baseline.confidence[rows], unknown, unknown, unknown, rank, unknown)
        return Readings(*(np.vstack(pair) for pair in zip(trace.readings(split), own, strict=True)))

    def longer(costs: Costs) -> Costs:
        rest = max(costs.plain - sum(costs.stages), 0)
        return replace(costs, stages=(*costs.stages, rest), heads=(*costs.heads, 0.0))

    def extended() -> Trace:
        return replace(
            trace,
            layers=(*trace.layers, CLASSIFIER),
            costs=longer(trace.costs),
            times=trace.times and longer(trace.times),
            provenance=trace.provenance | {"last_layer": CLASSIFIER},
            blocks=(),
            known_readings=readings,
        )

    return trace.cached("with classifier", extended)
