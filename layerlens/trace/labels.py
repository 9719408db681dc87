"""Which class each label means. A label may be a class's name or its index, and all the evidence decides which."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerlens.analysis.inputs import UNLABELLED, as_array, as_column, find_labels, label_lookup
from layerlens.errors import LayerlensError, require_choice, some
from layerlens.tabular.columns import are_signs, class_number, distinct_texts, is_unlabelled, whole_number

BY_NAME, BY_INDEX, BY_SIGN = "class names", "class indices, from 0", "-1 for the first class and 1 for the second"
# Standard errors by which the model must agree better with one reading of the labels than with another.
CLEAR = 3
# More, for a reading that nothing else suggests, so that a model at chance is not taken for a misread one.
CLEAR_UNPROMPTED = 4


@dataclass(frozen=True)
class Matched:
    """Class indices, with -1 for an unlabelled sample, and what the labels were read as."""

    labels: np.ndarray
    read_as: str


@dataclass(frozen=True)
class LabelHints:
    """What a file or its user says about labels.

    `aliases` are other names for the same classes. `untyped` says that the labels come from a text file,
    where a name and a number look alike.
    """

    aliases: Sequence[Sequence[str]] = ()
    untyped: bool = False
    labels_are: str | None = None


def label_column(values: Any, count: int | None = None) -> np.ndarray:
    """One label per sample, from shape (N,), (N, 1) or (1, N), or from one-hot rows."""
    array = as_array(values, keep_text=True)
    if array.ndim == 2 and len(array) == 1 and count != 1:
        array = array[0]
    if array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf":
        ones = np.count_nonzero(array == 1, axis=1)
        if (ones > 1).any() or ones.sum() != np.count_nonzero(array):
            raise LayerlensError(
                f"Expected labels to hold one value per sample, or one-hot rows, but the rows of {array.shape} "
                "are not all zeros and a single 1. Give each sample one class."
            )
        return np.where(ones, array.argmax(axis=1), -100)
    return as_column(array, count, "labels")


def match_labels(
    values: Any,
    classes: Sequence[str],
    hints: LabelHints | None = None,
    predict: Callable[[], np.ndarray] | None = None,
) -> Matched:
    """`predict` gives the model's class for each sample, and is called only if the labels have two readings."""
    hints = hints or LabelHints()
    column = as_array(values, keep_text=True)
    if column.ndim == 2 and min(column.shape) > 1:
        labels = label_column(column)
        if column.shape[1] != len(classes):
            raise LayerlensError(f"The one-hot labels have {column.shape[1]} classes, but there are {len(classes)}.")
        return Matched(np.maximum(labels, UNLABELLED), "one-hot rows")
    texts, places = distinct_texts(column)
    texts = [text.strip() for text in texts]
    by_name = next((found for names in (classes, *hints.aliases) if (found := _by_name(texts, names))), None)
    by_index = _by_index(texts, len(classes))
    if hints.labels_are is not None:
        require_choice("--labels-are", hints.labels_are, ("names", "indices"))
        found, read_as = (by_name, BY_NAME) if hints.labels_are == "names" else (by_index, BY_INDEX)
        if found is None:
            raise _mismatch(texts, classes)
        return Matched(np.array(found)[places], read_as)
    if len(classes) == 2 and are_signs(texts) and -1 not in map(whole_number, classes):
        signs = [{-1: 0, 1: 1}.get(whole_number(text) or 0, UNLABELLED) for text in texts]
        return Matched(np.array(signs)[places], BY_SIGN)

    is_text = column.dtype.kind in "OSU" and any(isinstance(value, str | bytes) for value in column.flat)
    if by_name and (not by_index or (is_text and not hints.untyped)):
        return Matched(np.array(by_name)[places], BY_NAME)
    if not by_index:
        raise _mismatch(texts, classes)
    indices = Matched(np.array(by_index)[places], BY_INDEX)
    if not by_name or by_name == by_index:
        if predict:
            _refuse_renumbered(texts, places, len(classes), predict)
        return indices
    names = Matched(np.array(by_name)[places], BY_NAME)
    # A data loader gives indices, also for folders that are named 0, 1, 10, 11, 2.
    are_indices_reordered = sorted(classes) == sorted(map(str, range(len(classes))))
    likely, other = (indices, names) if are_indices_reordered and not is_text else (names, indices)
    if predict is None:
        return likely
    predicted = predict()
    lead = _lead(other.labels == predicted, likely.labels == predicted)
    if 0 < lead < CLEAR:
        raise LayerlensError(
            f"The labels could be the names of the classes {some(classes)}, or their indices from 0. Say which with "
            "--labels-are names or --labels-are indices. In Python, give each label's name as text."
        )
    return other if lead >= CLEAR else likely


def _by_name(texts: list[str], names: Sequence[str]) -> list[int] | None:
    """None unless each text is unlabelled, or the name of exactly one class."""
    numbers = [class_number(name) for name in names]
    of_number = {number: label for label, number in enumerate(numbers) if number is not None}
    uses, number_uses = Counter(names), Counter(numbers)
    labels = []
    for text, label in zip(texts, find_labels(texts, label_lookup(names)), strict=True):
        if label is None and (number := class_number(text)) is not None and number_uses[number] == 1:
            label = of_number[number]
        if label is None and _has_no_label(text):
            label = UNLABELLED
        if label is None or (label != UNLABELLED and uses[names[label]] > 1):
            return None
        labels.append(label)
    return labels


def _by_index(texts: list[str], count: int) -> list[int] | None:
    labels = []
    for text in texts:
        number = class_number(text)
        if _has_no_label(text):
            labels.append(UNLABELLED)
        elif number is not None and 0 <= number < count:
            labels.append(number)
        else:
            return None
    return labels


def _has_no_label(text: str) -> bool:
    return is_unlabelled(text) or text == "None"


def _lead(is_right: np.ndarray, is_right_otherwise: np.ndarray) -> float:
    """By how many standard errors the model is more often right under one reading of the labels than under another."""
    wins, losses = int((is_right & ~is_right_otherwise).sum()), int((is_right_otherwise & ~is_right).sum())
    return (wins - losses) / max(wins + losses, 1) ** 0.5


def _refuse_renumbered(texts: list[str], places: np.ndarray, count: int, predict: Callable[[], np.ndarray]) -> None:
    """Labels may pass for indices and still be numbered otherwise than the logits. Only the model can show that."""
    numbers = np.array([-100 if (number := class_number(text)) is None else number for text in texts])
    given = numbers[numbers != -100]
    if not len(given):
        return
    # The label of each class, in the order of the logits.
    numberings = []
    if given.min() in (1, -1) and np.ptp(given) < count:
        numberings.append(np.arange(count) + given.min())
    if count > 10:
        text_order = np.argsort(np.arange(count).astype(str))
        numberings += [text_order, np.argsort(text_order)]
    if not numberings:
        return
    # Samples marked -1 would count for one numbering alone.
    labels, predicted = np.where(numbers >= 0, numbers, -100)[places], predict()
    for numbering in numberings:
        agrees = labels == numbering[predicted]
        # A model that always says the same would fit whichever numbering gave it the commonest label.
        if _lead(agrees, labels == predicted) >= CLEAR_UNPROMPTED and len(np.unique(predicted[agrees])) > 1:
            raise LayerlensError(
                f"The labels fit far better if the logits are for the labels {some(map(str, numbering))}, in that "
                "order. If so, list the classes like that with --classes (classes= in Python). "
                "If not, pass --labels-are indices (in Python, give each label's name as text)."
            )


def _mismatch(texts: list[str], classes: Sequence[str]) -> LayerlensError:
    given = [text for text in texts if not _has_no_label(text)]
    unknown = next((text for text in given if not _by_name([text], classes)), given[0])
    numbers = [number for text in given if (number := class_number(text)) is not None]
    if len(numbers) == len(given):
        return LayerlensError(
            f"Labels must be among the classes {some(classes)}, or be their indices 0 to {len(classes) - 1}, but they "
            f"run from {min(numbers)} to {max(numbers)}. If they count from 1, list the classes as the labels name "
            "them with --classes (classes= in Python). Mark an unlabelled sample with -1."
        )
    if unknown in classes:
        return LayerlensError(f"Several classes are named {unknown!r}. Give them different names with --classes.")
    if unknown.replace(".", "", 1).removeprefix("-").isdecimal() and class_number(unknown) is None:
        return LayerlensError(f"Labels must be whole numbers or class names, but one is {unknown}.")
    return LayerlensError(
        f"The label {unknown!r} is not one of the classes {some(classes)}. "
        "Correct it, or give the names, in the order of the logits, with --classes."
    )
