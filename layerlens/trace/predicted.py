"""Predictions and confidences with no logits: their classes, and whether the confidences can be what they claim."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from layerlens.analysis.calibration import as_fractions
from layerlens.analysis.inputs import as_array, folded
from layerlens.errors import LayerlensError, some
from layerlens.limits import require_within_limit
from layerlens.tabular.columns import are_signs, class_number, distinct_texts, is_unlabelled, whole_number
from layerlens.trace.labels import BY_NAME, LabelHints, Matched, label_column, match_labels
from layerlens.trace.probabilities import rounding_error

LIST_THEM = "List the classes with --classes (classes= in Python)."


def classes_in(predictions: np.ndarray, labels: Any) -> list[str]:
    """With no logits to count them, the classes are those that the predictions and labels show."""
    predicted = _distinct(predictions)
    labelled = set() if labels is None else _distinct(label_column(labels))
    # NA and -1 mark a missing label, unless the model predicts them too.
    marks = {text for text in predicted | labelled if is_unlabelled(text) or text == "None"}
    meant = {text for text in marks if text and text in predicted and (text in labelled or text == "None")}
    others = [class_number(text) for text in (predicted | labelled) - marks]
    if None not in others:
        # Among numbers, only the -1 of a scale such as -1, 0, 1 is a class.
        is_scale = set(others) <= {0, 1} or any(number and number < 0 for number in others)
        meant = {text for text in meant if is_scale and whole_number(text) == -1}
    names = (predicted | labelled) - (marks - meant)
    numbers = [number for name in names if (number := class_number(name)) is not None]
    if len(numbers) == len(names):
        if (are_signs(labelled) or are_signs(predicted)) and set(numbers) <= {-1, 1}:
            return ["-1", "1"]
        if min(numbers, default=0) < 0:
            return list(map(str, sorted({*numbers, *(-1 for text in marks if whole_number(text) == -1)})))
        if names and all(whole_number(name) is None for name in names):
            return ["False", "True"]
        shape = np.shape(as_array(labels, keep_text=True))
        return _counted([*numbers, shape[1] - 1] if len(shape) == 2 and shape[0] > 1 else numbers)
    for column in (predicted & names, labelled & names):
        if column and all(class_number(text) is not None for text in column):
            odd = min(name for name in names if class_number(name) is None)
            raise LayerlensError(
                f"Predictions and labels must both be numbers or both be names, but one is {odd!r}. {LIST_THEM}"
            )
        _require_one_spelling(column)
    if "None" in labelled - predicted:
        raise LayerlensError(f"The label None could be a class, or mean that there is no label. {LIST_THEM}")
    return sorted({folded(name): name for name in (*sorted(labelled & names), *sorted(predicted & names))}.values())


def _distinct(values: np.ndarray) -> set[str]:
    return {text.strip() for text in distinct_texts(values)[0]}


def _counted(numbers: list[int]) -> list[str]:
    count = max([1, *numbers]) + 1
    require_within_limit("classes", count)
    return list(map(str, range(count)))


def _require_one_spelling(names: set[str]) -> None:
    spelling_of: dict[str, str] = {}
    for name in sorted({unicodedata.normalize("NFKC", name) for name in names}):
        if (other := spelling_of.setdefault(folded(name), name)) != name:
            raise LayerlensError(f"{other!r} and {name!r} could be one class or two. {LIST_THEM}")


def match_both(
    predictions: np.ndarray, labels: Any, classes: Sequence[str], hints: LabelHints
) -> tuple[np.ndarray, Matched | None]:
    """The class indices of `predictions`, of shape (layers, samples), and the labels."""
    flat = predictions.reshape(-1)
    if labels is not None and np.ndim(labels) == 1 and not are_signs(_distinct(labels)):
        # Numbers that are written alike mean the same in both, wherever that is possible.
        with suppress(LayerlensError):
            both = match_labels(np.concatenate([flat, labels], dtype=_common_type(flat, labels)), classes, hints)
            hints = replace(hints, labels_are=hints.labels_are or _firm_reading(both, classes))
    predicted = match_labels(flat, classes, hints).labels.reshape(predictions.shape)
    if labels is None:
        return predicted, None
    return predicted, match_labels(labels, classes, hints, lambda: predicted[-1])


def _common_type(first: np.ndarray, second: np.ndarray) -> Any:
    return None if first.dtype.kind in "biuf" and second.dtype.kind in "biuf" else object


def _firm_reading(both: Matched, classes: Sequence[str]) -> Any:
    """None for classes that are their own indices, where there is nothing to choose."""
    if list(classes) == list(map(str, range(len(classes)))):
        return None
    return "names" if both.read_as == BY_NAME else "indices"


def top_confidences(values: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Fractions, from fractions or percentages, each of which can be the largest probability among the classes."""
    flat = values.reshape(-1)
    if flat.dtype.kind in "iuf" and np.mean(flat > 1) > 0.5 and flat.max() <= 100:
        flat = flat / 100
    flat = as_fractions(flat, len(flat), "the confidences")
    if flat.min() < 1 / len(classes) - max(rounding_error(flat), 0.005):
        raise LayerlensError(
            f"A confidence of {flat.min():g} is impossible for the likeliest of the {len(classes)} classes "
            f"{some(classes)}. If it is the probability of the second of two classes, pass --key logits=NAME "
            "--probabilities (in Python, Trace.from_logits with probabilities=True). "
            "If the model has more classes, list them all with --classes."
        )
    return flat.reshape(values.shape)
