"""The fields of a Trace, from the arrays that a user has."""

from functools import partial
from typing import Any

import numpy as np

from layerlens.analysis.inputs import UNLABELLED, as_array, as_column
from layerlens.analysis.softmax import Readings
from layerlens.errors import LayerlensError, require_choice
from layerlens.files.mapped import take
from layerlens.trace import arrays, outputs
from layerlens.trace.copies import find_copies
from layerlens.trace.folder.logits import blocks_over
from layerlens.trace.groups import as_groups, note_divided, units_of
from layerlens.trace.labels import LabelHints, Matched, label_column, match_labels
from layerlens.trace.metadata import as_metadata
from layerlens.trace.predicted import classes_in, match_both, top_confidences
from layerlens.trace.probabilities import are_probabilities, refuse_probabilities, require_probabilities, total_of

Fields = dict[str, Any]
HINT_CLASSES = 8


def logit_fields(
    logits: Any,
    probabilities: bool = False,
    raw: bool = True,
    order: str | None = None,
    labels: Any = None,
    classes: Any = None,
    hints: LabelHints | None = None,
    **about: Any,
) -> Fields:
    """The arguments are those of `Trace.from_logits`. `hints` help to read the labels."""
    labels = _as_given(labels)
    values = outputs.logit_layers(logits, sample_count(labels, about.get("ids")), order)
    fields = _sample_fields(len(values), len(values[0]), **about)
    classes = arrays.as_names(classes, outputs.class_count(values), "class", "{}")
    is_binary = values[0].shape[1] == 1
    if probabilities:
        require_probabilities(values, fields["layers"], fields["ids"])
    elif is_binary and not raw:
        raise LayerlensError("One log-probability per sample is not read. Give its exponential, as a probability.")
    else:
        refuse_probabilities(values, fields["layers"])
    totals = [total_of(layer) for layer in values] if probabilities else None
    predict = partial(outputs.last_predictions, values, totals)
    matched = None if labels is None else match_labels(labels, classes, hints, predict)
    fields, read = _with_labels(fields, matched, classes), partial(outputs.take_rows, values, totals)
    hints_of_copies = take(values[-1][:, :HINT_CLASSES], np.arange(len(values[-1])))
    fields = _with_split(fields, find_copies(hints_of_copies, read, fields["labels"]))
    blocks = blocks_over(fields["split"], len(values), len(classes), read)
    # One logit is a difference between two, so their level is lost, as it is in probabilities.
    raw = raw and not (probabilities or is_binary or any(are_probabilities(layer, logs=True) for layer in values))
    return fields | {"blocks": blocks, "raw": raw}


def prediction_fields(
    prediction: Any,
    confidence: Any,
    order: str | None = None,
    labels: Any = None,
    classes: Any = None,
    hints: LabelHints | None = None,
    **about: Any,
) -> Fields:
    """The arguments are those of `Trace.from_predictions`. `hints` help to read the labels."""
    labels = _as_given(labels)
    count = sample_count(labels, about.get("ids"))
    predicted = np.stack(outputs.per_layer(prediction, 1, count, order, "predictions"))
    sure = np.stack(outputs.per_layer(confidence, 1, count, order, "confidences"))
    if sure.shape != predicted.shape:
        raise LayerlensError(f"The predictions have shape {predicted.shape}, but the confidences {sure.shape}.")
    classes = classes_in(predicted, labels) if classes is None else classes
    classes = arrays.as_names(classes, len(classes), "class", "{}")
    predicted, matched = match_both(predicted, labels, classes, hints or LabelHints())
    fields = _with_labels(_sample_fields(*predicted.shape, **about), matched, classes)
    if (blank := (predicted < 0).any(axis=0)).any():
        raise LayerlensError(f"Sample {fields['ids'][blank][0]} has no prediction.")
    readings = Readings.empty(*predicted.shape)
    readings.prediction[:] = predicted
    readings.confidence[:] = top_confidences(sure, classes)
    readings.label_rank[:] = np.where(fields["labels"] < 0, -1, readings.prediction != fields["labels"])
    for unknown in (readings.entropy, readings.margin, readings.label_logprob, readings.brier):
        unknown[:] = np.nan
    copies = find_copies(readings.confidence.T, lambda rows: readings.confidence[:, rows, None], fields["labels"])
    fields = _with_split(fields, copies)

    def of_split(split: str) -> Readings:
        return readings.take(np.flatnonzero(fields["split"] == split))

    return fields | {"blocks": (), "raw": False, "known_readings": of_split}


def sample_count(labels: Any, ids: Any) -> int | None:
    if labels is not None:
        return len(label_column(labels))
    return None if ids is None else len(as_column(as_array(ids, keep_text=True), None, "ids"))


def _as_given(labels: Any) -> np.ndarray | None:
    """A column, or one-hot rows."""
    if labels is None:
        return None
    array = as_array(labels, keep_text=True)
    return array if array.ndim == 2 and min(array.shape) > 1 else label_column(array)


def _with_labels(fields: Fields, matched: Matched | None, classes: tuple[str, ...]) -> Fields:
    if matched is None:
        return fields | {"labels": np.full(len(fields["ids"]), UNLABELLED), "classes": classes}
    provenance = fields["provenance"] | {"labels_read_as": matched.read_as}
    return fields | {"labels": matched.labels, "classes": classes, "provenance": provenance}


def _with_split(fields: Fields, copies: np.ndarray) -> Fields:
    units = units_of(len(copies), fields["groups"], copies)
    if fields["split"] is None and len(units) > 1 and not units.any():
        raise LayerlensError("All the samples are one group, so they cannot be divided into `cal` and `test`.")
    split = arrays.as_split(fields["split"], fields["ids"], units, fields["provenance"]["seed"])
    note_divided(fields["groups"], split)
    return fields | {"split": split, "copies": copies}


def _sample_fields(
    depth: int,
    count: int,
    split: Any = None,
    cost: Any = None,
    layers: Any = None,
    ids: Any = None,
    groups: Any = None,
    metadata: Any = None,
    seed: int = 0,
) -> Fields:
    """`split` is still as it was given, since the default depends on the outputs."""
    ids = arrays.as_ids(ids, count)
    metadata = as_metadata(metadata, ids)
    if isinstance(groups, str) and metadata is not None:
        require_choice("metadata column", groups, list(metadata))
        groups = metadata[groups]
    return {
        "ids": ids,
        "split": split,
        "groups": as_groups(groups, ids),
        "metadata": metadata,
        "layers": arrays.as_names(layers, depth, "layer", "L{}"),
        "costs": arrays.as_costs(cost, depth),
        "provenance": {"seed": seed},
    }
