"""Labels as they were typed, and the classes that they show where none are declared."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import UNLABELLED, as_array
from layerlens.limits import require_within_limit

# As spreadsheets, R and pandas write a missing value. `None` is not here, since it is often a class.
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "<na>", "null"})
UNLABELLED_NUMBERS = (-1, -100)
TRUTH_VALUES = {"false": 0, "true": 1}
WHOLE_NUMBER = re.compile(r"[-+]?[0-9]{1,15}([.,]0*)?|[-+]?[0-9]\.[0-9]+[eE]\+?[0-9]{1,2}")


def distinct_texts(values: Any) -> tuple[list[str], np.ndarray]:
    """The distinct values as text, with "" for a missing one, and the place of each value among them."""
    places, distinct = pd.factorize(as_array(values, keep_text=True).reshape(-1))
    texts = [value.decode() if isinstance(value, bytes) else str(value) for value in distinct.tolist()]
    if (places < 0).any():
        return [*texts, ""], np.where(places < 0, len(texts), places)
    return texts, places


def whole_number(text: str) -> int | None:
    """3 for `3`, `03`, `3.0` and `3.000e+00`."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if not WHOLE_NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() and abs(number) < 2**53 else None


def is_missing(text: str) -> bool:
    return text.strip().casefold() in MISSING


def is_unlabelled(text: str) -> bool:
    return is_missing(text) or whole_number(text) in UNLABELLED_NUMBERS


def class_number(text: str) -> int | None:
    """A whole number, or 0 and 1 for False and True."""
    return TRUTH_VALUES.get(text.strip().casefold(), whole_number(text))


def are_signs(texts: Iterable[str]) -> bool:
    """Whether the labels are -1 and 1, which are then two classes."""
    return {whole_number(text) for text in texts if not is_missing(text)} - {-100} == {-1, 1}


def labels_and_classes(values: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each sample's class index, -1 if it is unlabelled, and the classes' names.

    Whole numbers are class indices, so the classes run from 0 to the highest. Names are sorted.
    A blank, NA, -1 or -100 is unlabelled, except that labels of only -1 and 1 are two classes.

    >>> labels_and_classes(["dog", "NA", "cat"])
    (array([ 1, -1,  0]), ('cat', 'dog'))
    """
    texts, places = distinct_texts(values)
    texts = [text.strip() for text in texts]
    labelled = [text for text in texts if not is_unlabelled(text)]
    numbers = {text: number for text in labelled if (number := class_number(text)) is not None}
    if are_signs(texts):
        classes = ["-1", "1"]
        label_of = {text: int(whole_number(text) == 1) for text in texts if whole_number(text) in (-1, 1)}
    elif labelled and all(text.casefold() in TRUTH_VALUES for text in labelled):
        classes, label_of = ["False", "True"], numbers
    elif len(numbers) == len(labelled) and min(numbers.values(), default=0) >= 0:
        count = max(numbers.values(), default=-1) + 1
        require_within_limit("classes", count)
        classes, label_of = [str(number) for number in range(count)], numbers
    elif len(numbers) == len(labelled):
        # On a scale such as -2 to 2, -1 is a class like the others.
        numbers |= {text: -1 for text in texts if whole_number(text) == -1}
        scale = sorted(set(numbers.values()))
        classes, label_of = list(map(str, scale)), {text: scale.index(number) for text, number in numbers.items()}
    else:
        classes = sorted(set(labelled))
        label_of = {name: label for label, name in enumerate(classes)}
    return np.array([label_of.get(text, UNLABELLED) for text in texts], np.int64)[places], tuple(classes)
