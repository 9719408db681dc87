"""Which columns of a table hold what. Names and the first rows decide together, and a conflict is asked about."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from layerlens.analysis.inputs import folded
from layerlens.errors import LayerlensError, some
from layerlens.importers.cells import as_typed, holds_lists, holds_plain_values, numbers, numbers_or_none
from layerlens.importers.class_columns import class_of, families, is_label_word, is_value_word, kind_named
from layerlens.importers.ordering import numbered_order
from layerlens.importers.roles import ask_for, assign_roles, named_ids, unassigned
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.columns import class_number, distinct_texts, is_unlabelled
from layerlens.tabular.names import ROW_INDEX, columns_for, plain
from layerlens.trace.probabilities import sum_to_one, total_of

Roles = dict[str, list[str]]

# The only output of a binary classifier, or the confidence in a prediction.
ONE_VALUE = re.compile(
    r"(y|pred|predicted|max|top)?(p|prob|proba|probability|score|logit|output)(1|pos|positive|true|max|top|top1)?"
)
LAYER_IN_NAME = re.compile(r"\d+\D+\d+|(layer|exit|block|head|l)_?\d+.*", re.IGNORECASE)


def table_roles(first: Chunk, chosen: Mapping[str, str], classes: Sequence[str] | None) -> Roles:
    """The columns under each role. `first` is the table's first rows, and `classes` are the declared ones."""
    names = first.cells.column_names
    roles = assign_roles(names, chosen, first.file)
    roles.pop("classes", None)
    if "layers" not in roles:
        roles.pop("cost", None)
    if "logits" not in chosen and not ("prediction" in chosen and "confidence" in chosen):
        _find_outputs(first, roles, classes)
    elif "logits" not in chosen:
        roles.pop("logits", None)
    if "logits" in roles:
        roles.pop("confidence", None)
    elif lacking := [role for role in ("prediction", "confidence") if role not in roles]:
        raise ask_for(lacking[0] if len(lacking) == 1 else "logits", names, first.file)
    if (
        "labels" not in roles
        and "labels" not in chosen
        and (one_hot := one_hot_family(first, unassigned(names, roles)))
    ):
        roles["labels"] = one_hot
    if "ids" not in chosen and (ids := _id_column(first, roles)):
        roles["ids"] = [ids]
    return roles


def one_hot_family(chunk: Chunk, names: Sequence[str]) -> list[str] | None:
    for word, family in families(names).items():
        if (is_label_word(word) or word == "class") and all(is_zero_or_one(chunk, name) for name in family):
            return numbered_order(family) or family
    return None


def is_zero_or_one(chunk: Chunk, name: str) -> bool:
    return all(class_number(str(value)) in (0, 1) for value in chunk.cells[name].unique().to_pylist())


def _find_outputs(first: Chunk, roles: Roles, classes: Sequence[str] | None) -> None:
    """Adds the logits to `roles`, or else the prediction and its confidence."""
    if "prediction" in roles and "logits" not in roles and _are_outputs(first, roles["prediction"][0]):
        roles["logits"] = roles.pop("prediction")
    if "logits" in roles and holds_lists(first.cells[roles["logits"][0]]):
        return
    single = roles.pop("logits", [])
    free = unassigned(first.cells.column_names, roles)
    if per_layer := _list_columns(first, free):
        roles["logits"] = per_layer
    elif per_class := _class_family(first, free) or _named_after_classes(first, roles, free, classes):
        if ranked := _ranked_classes(first, per_class, free):
            roles["prediction"], roles["confidence"] = ranked[:1], per_class[:1]
        else:
            roles["logits"] = per_class
    elif "confidence" not in roles:
        _read_one_value(first, roles, single or [name for name in free if ONE_VALUE.fullmatch(plain(name))])


def _are_outputs(first: Chunk, name: str) -> bool:
    """A column called `prediction` may hold what the model put out, rather than a class."""
    values = numbers_or_none(first.cells[name])
    return holds_lists(first.cells[name]) or (values is not None and bool((values != values.round()).mean() > 0.5))


def _list_columns(first: Chunk, free: list[str]) -> list[str] | None:
    listed = [name for name in free if holds_lists(first.cells[name])]
    if len(listed) == 1 and not kind_named(listed) and (families(free) or "embed" in listed[0].lower()):
        return None
    return listed if len(listed) < 2 else numbered_order(listed)


def _class_family(first: Chunk, free: list[str]) -> list[str] | None:
    found = {word: numbered_order(family) or family for word, family in families(free).items()}
    candidates = [family for word, family in found.items() if is_value_word(word)]
    if not candidates:
        others = [family for word, family in found.items() if not is_label_word(word)]
        candidates = [family for family in others if all(_are_outputs(first, name) for name in family[:2])]
    if not candidates:
        return None
    raw = [family for family in candidates if kind_named(family) == "logits"]
    if len(raw) == 1 and all(len(family) == len(raw[0]) for family in candidates):
        candidates = raw
    names = [class_of(column) for column in candidates[0]]
    numbered = sum(name.removeprefix("-").isdecimal() for name in names)
    if len(candidates) > 1 or 1 < numbered < len(names) or all(LAYER_IN_NAME.fullmatch(name) for name in names):
        raise LayerlensError(
            f"Cannot tell which of {some(column for family in candidates for column in family)} in {first.file} are "
            "one layer's values for each class. Name them with --key logits=NAME,NAME or --key 'logits=PREFIX*'."
        )
    return candidates[0]


def _named_after_classes(
    first: Chunk, roles: Roles, free: list[str], classes: Sequence[str] | None
) -> list[str] | None:
    """Columns that have a class's name and no more."""
    column_of = {folded(name): name for name in free} | {name: name for name in free}
    if classes and all(folded(name) in column_of for name in classes):
        return [column_of.get(name, column_of[folded(name)]) for name in classes]
    shown = first.cells[roles["labels"][0]] if "labels" in roles else None
    if shown is None or holds_lists(shown) or folded(str(shown[0].as_py())) not in column_of:
        return None
    counters = {ROW_INDEX, *columns_for(free, "ids"), *columns_for(free, "file")}
    numeric = [name for name in free if name not in counters and numbers_or_none(first.cells[name]) is not None]
    if len(numeric) < 2:
        return None
    # Only their sum can show that no other column is among them.
    values = numbers(first, numeric)
    return numeric if sum_to_one(values, total_of(values)).all() else None


def _ranked_classes(first: Chunk, family: list[str], free: list[str]) -> list[str] | None:
    """If the columns are only the top few values, as in index_0, prob_0, index_1, prob_1: those with their classes."""
    ranks = [class_of(name) for name in family]
    siblings = [numbered_order(other) or other for other in families(free).values()]
    siblings = [other for other in siblings if [class_of(name) for name in other] == ranks and other != family]
    siblings = [other for other in siblings if not _are_outputs(first, other[0]) and not kind_named(other)]
    if not siblings or (np.diff(numbers(first, family), axis=1) > 0).any():
        return None
    if kind_named(family) in ("logits", "log-probabilities"):
        raise LayerlensError(
            f"{first.file} has only the top {len(family)} values of each sample, in {some(family)}, and a confidence "
            "needs the logits of all classes. Save them all, or save probabilities (timm's --output-type prob). "
            f"If these are one column per class, pass --key logits={','.join(family[:8])}."
        )
    return siblings[0]


def _read_one_value(first: Chunk, roles: Roles, single: list[str]) -> None:
    single = [name for name in single if kind_named([name]) == "logits"] or single
    if len(single) != 1:
        return
    values = numbers(first, single)
    free = unassigned(first.cells.column_names, roles)
    # timm calls its prediction `index`.
    index = [name for name in free if plain(name) == "index" and not _is_distinct(first, name)]
    if "prediction" not in roles and "layers" not in roles and index:
        roles["prediction"] = index
    is_fraction = kind_named(single) != "logits" and values.min() >= 0 and values.max() <= 100
    half = 0.5 * total_of(values)
    if "prediction" in roles and is_fraction:
        is_binary = pc.count_distinct(first.cells[roles["prediction"][0]]).as_py() <= 2
        roles["logits" if is_binary and values.min() < half else "confidence"] = single
    elif is_fraction and (label := _label_that_may_be_predicted(first, values.min() >= half)):
        raise LayerlensError(
            f"In {first.file}, `{single[0]}` could be the confidence in `{label}`, as a prediction. If so, "
            f"pass --key prediction={label} --key confidence={single[0]}. "
            f"If it is the probability of the second class, pass --key logits={single[0]}."
        )
    else:
        roles["logits"] = single


def _label_that_may_be_predicted(first: Chunk, is_always_sure: bool) -> str | None:
    """A transformers pipeline calls its prediction `label`, and its confidence `score`."""
    for name in columns_for(first.cells.column_names, "labels"):
        if holds_plain_values(first.cells[name]):
            classes = [text for text in distinct_texts(as_typed(first.cells[name]))[0] if not is_unlabelled(text)]
            if len({folded(text) for text in classes}) > 2 or (is_always_sure and len(first.cells) >= 10):
                return name
    return None


def _id_column(first: Chunk, roles: Roles) -> str | None:
    """A column that is named as ids must be ids. File names and counters are, if no two are equal."""
    free = unassigned(first.cells.column_names, roles)
    if named := named_ids(free, first.file):
        return named
    for name in (*columns_for(free, "file"), *columns_for(free, "ids")):
        if holds_plain_values(first.cells[name]) and ("layers" in roles or _is_distinct(first, name)):
            return name
    return None


def _is_distinct(first: Chunk, name: str) -> bool:
    return len(first.cells[name].unique()) == len(first.cells)
