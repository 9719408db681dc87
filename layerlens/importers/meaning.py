"""What the values are, and which class each column is. The user's word, the names and the numbers must agree."""

import re
from collections.abc import Sequence

import numpy as np

from layerlens.analysis.inputs import as_array, find_labels, label_lookup
from layerlens.errors import LayerlensError, some
from layerlens.importers.class_columns import Kind, kind_named, split_name
from layerlens.importers.class_files import ClassFile
from layerlens.importers.content import Content
from layerlens.tabular.columns import class_number, distinct_texts
from layerlens.trace.arrays import as_texts
from layerlens.trace.labels import LabelHints, match_labels
from layerlens.trace.outputs import last_predictions
from layerlens.trace.probabilities import are_probabilities, lie_within, tiles, total_of

# Fewer values than this may all lie between 0 and 1 by chance.
ENOUGH_VALUES = 40


def kind_of(content: Content, layers: Sequence[np.ndarray], probabilities: bool | None, raw: bool | None) -> Kind:
    """`probabilities` and `raw` are the user's word, or None."""
    names = content.sources["logits"]
    named = kind_named(names)
    if probabilities:
        return "probabilities"
    if raw is False or named == "log-probabilities":
        return "log-probabilities"
    if probabilities is False or named == "logits":
        return "logits"
    if named == "probabilities":
        return named
    is_named_by_class = content.column_classes == names and not names[0].isdecimal()
    if is_named_by_class and all(are_probabilities(rows / total_of(rows)) for rows in tiles(layers[-1])):
        # Columns with no more than a class's name were found by their sum, and have no other name to go by.
        return "probabilities"
    is_wide = layers[0].shape[1] > 1 and layers[0].size >= ENOUGH_VALUES
    if is_wide and lie_within(layers, 1) and not any(are_probabilities(rows) for rows in layers):
        raise LayerlensError(
            f"The values of {some(names)} in {content.file} all lie between 0 and 1, as logits rarely do. If they are "
            "logits, pass --logits. If they are probabilities, pass --probabilities: each row must then sum to 1."
        )
    return "logits"


def classes_of(content: Content, declared: ClassFile | None) -> tuple[ClassFile | None, list[int] | None]:
    """The classes, and the order to put the logits' columns in, where their names show another than the declared."""
    own = content.column_classes
    if declared is None:
        return (None if own is None else ClassFile(own, _numbers_in(own))), None
    if own is None or len(own) != len(declared.names):
        return declared, None
    if own == list(map(str, range(len(own)))) and not content.has_columns_shuffled:
        return declared, None  # The columns are numbered by position, whatever the classes are called.
    for names in (declared.names, *declared.aliases):
        places = find_labels(names, label_lookup(own))
        if None not in places and len(set(places)) == len(own):
            order = [place or 0 for place in places]
            return declared, None if order == sorted(order) else order
    shared = [at for at, place in enumerate(find_labels(declared.names, label_lookup(own))) if place not in (None, at)]
    if shared and None in map(class_number, own):
        raise LayerlensError(
            f"The columns of {content.file} are for the classes {some(own)}, but --classes lists "
            f"{some(declared.names)}. Spell them alike, or leave out --classes."
        )
    return ClassFile(declared.names, [*declared.aliases, own]), None


def _numbers_in(names: list[str]) -> list[list[str]]:
    """The classes class_1 and class_2 may be labelled 1 and 2."""
    matches = [re.fullmatch(r"(\D+)(\d+)", name) for name in names]
    if not all(matches) or len({match[1] for match in matches if match}) > 1:
        return []
    return [[match[2] for match in matches if match]]


def require_second_class(content: Content, classes: Sequence[str]) -> None:
    """A binary classifier's one value is for the second class, so its column must not name the first."""
    name = content.sources["logits"][0]
    parts = split_name(name)
    if parts and find_labels([parts.name], label_lookup(classes)) == [0]:
        raise LayerlensError(
            f"`{name}` is for the first of the classes {some(classes)}, but a single value must be for the second. "
            "List the classes in the other order with --classes."
        )


def require_same_predictions(content: Content, last: np.ndarray, classes: Sequence[str], hints: LabelHints) -> None:
    """A column of predictions beside the logits shows whether they were read rightly. `last` is the last layer."""
    stated = as_array(content.prediction, keep_text=True)
    stated = stated[-1] if stated.ndim == 2 and stated.shape[1] == len(last) else stated
    if stated.shape != (len(last),):
        return
    name = content.sources["prediction"][0]
    remedy = "Give the classes in the order of the logits with --classes, or ignore it with --key prediction=none."
    try:
        predicted = match_labels(stated, classes, hints, lambda: last_predictions([last], None)).labels
    except LayerlensError as error:
        if None in map(class_number, distinct_texts(stated)[0]):
            return  # Names of classes that are only numbered here say nothing.
        raise LayerlensError(
            f"`{name}` in {content.file} does not fit the classes {some(classes)}. {remedy}"
        ) from error
    start = 0
    for tile in tiles(last):
        here = predicted[start : start + len(tile)]
        is_other = (here >= 0) & (tile[np.arange(len(tile)), here] < tile.max(axis=1))
        if is_other.any():
            row = start + is_other.argmax()
            sample = row if content.ids is None else as_texts(content.ids)[row]
            raise LayerlensError(
                f"In {content.file}, `{name}` is {stated[row]} for sample {sample}, but its largest value is for the "
                f"class {classes[tile[row - start].argmax()]}. {remedy}"
            )
        start += len(tile)
