"""The fields of a Trace, from the arrays that a user has."""

from functools import partial
from typing import Any

import numpy as np

from layerlens.analysis.calibration import as_fractions
from layerlens.analysis.inputs import as_array, as_column
from layerlens.analysis.softmax import Readings
from layerlens.errors import LayerlensError
from layerlens.trace import arrays, outputs
from layerlens.trace.folder.logits import blocks_over

Fields = dict[str, Any]


def logit_fields(
    logits: Any, probabilities: bool = False, raw: bool = True, order: str | None = None, **about: Any
) -> Fields:
    values = outputs.logit_layers(logits, _count(about), order)
    fields = _sample_fields((len(values), *values[0].shape), **about)
    outputs.check_probabilities(values, fields["layers"], probabilities)
    read = partial(outputs.take_rows, values, logarithm=probabilities)
    are_logs = probabilities or any(outputs.are_probabilities(layer, logs=True) for layer in values)
    blocks = blocks_over(fields["split"], len(values), len(fields["classes"]), read)
    return fields | {"blocks": blocks, "raw": raw and not are_logs}


def prediction_fields(prediction: Any, confidence: Any, order: str | None = None, **about: Any) -> Fields:
    predicted = np.stack(outputs.per_layer(prediction, 1, _count(about), order, "predictions"))
    sure = np.stack(outputs.per_layer(confidence, 1, _count(about), order, "confidences"))
    if about.get("classes") is None:
        labels = [] if about.get("labels") is None else [as_array(about["labels"])]
        about["classes"] = arrays.classes_in(predicted, *labels)
    fields = _sample_fields((*predicted.shape, len(about["classes"])), **about)
    readings = Readings.empty(*predicted.shape)
    readings.prediction.flat[:] = arrays.labels_among(predicted.ravel(), predicted.size, fields["classes"])
    readings.confidence.flat[:] = as_fractions(sure.ravel(), predicted.size, "the confidences")
    if (blank := (readings.prediction < 0).any(axis=0)).any():
        raise LayerlensError(f"Sample {fields['ids'][blank][0]} has no prediction.")
    readings.label_rank[:] = np.where(fields["labels"] < 0, -1, readings.prediction != fields["labels"])
    for unknown in (readings.entropy, readings.margin, readings.label_logprob, readings.brier):
        unknown[:] = np.nan

    def of_split(split: str) -> Readings:
        return readings.take(np.flatnonzero(fields["split"] == split))

    return fields | {"blocks": (), "raw": False, "known_readings": of_split}


def _count(about: Fields) -> int | None:
    given = [name for name in ("labels", "ids") if about.get(name) is not None]
    return len(as_column(about[given[0]], None, given[0])) if given else None


def _sample_fields(
    shape: tuple[int, ...],
    labels: Any = None,
    split: Any = None,
    cost: Any = None,
    layers: Any = None,
    classes: Any = None,
    ids: Any = None,
    seed: int = 0,
) -> Fields:
    depth, count, width = shape
    ids, classes = arrays.as_ids(ids, count), arrays.as_names(classes, width, "class", "{}")
    return {
        "ids": ids,
        "split": arrays.as_split(split, ids, seed),
        "layers": arrays.as_names(layers, depth, "layer", "L{}"),
        "costs": arrays.as_costs(cost, depth),
        "labels": arrays.labels_among(labels, count, classes),
        "classes": classes,
        "provenance": {"seed": seed},
    }
