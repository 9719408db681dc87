"""A table of outputs, with a row per sample, or per sample and layer. Only its narrow columns stay in memory."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from layerlens.errors import LayerlensError, some
from layerlens.files.mapped import spilled
from layerlens.importers.cells import (
    as_typed,
    holds_lists,
    holds_plain_values,
    ids_in,
    is_text,
    lists,
    numbers,
    numbers_or_none,
)
from layerlens.importers.class_columns import class_of, split_name
from layerlens.importers.content import Content
from layerlens.importers.long_tables import by_layer, note_stacked_layers
from layerlens.importers.roles import named_ids, open_to_roles, unassigned
from layerlens.importers.table_roles import table_roles
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.columns import class_number, distinct_texts, whole_number
from layerlens.tabular.delimited import layout_of
from layerlens.tabular.kept import Kept
from layerlens.tabular.layout import NUMBER
from layerlens.tabular.names import ROW_INDEX, columns_for, plain
from layerlens.tabular.reading import DELIMITED_SUFFIXES, joined, read_chunks
from layerlens.tabular.text import format_suffix
from layerlens.trace.labels import label_column

MAX_IDENTIFIERS = 32
TOTALS = ("total", "grandtotal", "sum", "mean", "average")


def table_content(
    file: Path, chosen: Mapping[str, str], layers: Sequence[str] | None, classes: Sequence[str] | None, kept: Kept
) -> Content:
    """All but `file` are what the user gave."""
    is_bare = _is_bare_matrix(file)
    chosen = {"logits": "*", **chosen} if is_bare else chosen
    read = partial(read_chunks, file, [*chosen.values(), *kept.names], header=not is_bare)
    first = next(read())
    names, kept_columns = first.cells.column_names, kept.among(first.cells.column_names)
    roles = table_roles(replace(first, cells=first.cells.select(open_to_roles(names, kept, chosen))), chosen, classes)
    unused = unassigned(names, roles)
    identifiers = roles.get("ids", [])[:1] + _possible_identifiers(first, unused)
    unused = [name for name in unused if name != ROW_INDEX and name not in kept]
    content = Content(file, order="layers-first", sources=roles, unused=unused)
    narrow_names = [found[0] for role, found in roles.items() if role not in ("logits", "labels")] + identifiers
    narrow_names += kept_columns.values()
    expected, narrow_chunks, labels = set(names), [], []

    def each_chunk() -> Iterator[Chunk]:
        for chunk in read(numeric=[] if _has_lists(first, roles) else roles.get("logits", [])):
            if lacking := expected.difference(chunk.cells.schema.names):
                raise LayerlensError(f"From {chunk.place(0)} on, there is no {some(sorted(lacking))}.")
            chunk = _without_total(chunk, content)
            narrow_chunks.append(replace(chunk, cells=chunk.cells.select(list(dict.fromkeys(narrow_names)))))
            if "labels" in roles:
                labels.append(labels_in(chunk, roles["labels"]))
            yield chunk

    if "logits" in roles:
        _read_logits(content, first, each_chunk())
    else:
        deque(each_chunk(), 0)
    narrow = joined(narrow_chunks)
    content.kept = kept_in(narrow, kept)
    column_of = {role: narrow.cells[found[0]] for role, found in roles.items() if role not in ("logits", "labels")}
    content.identifiers = {name: ids_in(narrow.cells[name]) for name in identifiers}
    if "labels" in roles:
        content.labels, content.untyped = np.concatenate(labels), is_text(first.cells[roles["labels"][0]])
    if "prediction" in roles:
        content.prediction = as_typed(column_of["prediction"])[None]
    if "confidence" in roles:
        content.confidence = numbers(narrow, roles["confidence"][:1]).T
    if "split" in roles:
        content.split = as_typed(column_of["split"])
    if "ids" in roles:
        _read_ids(content, narrow, is_required="ids" in chosen or "layers" in roles)
    if "layers" not in roles:
        if "layers" not in chosen:
            note_stacked_layers(content)
        return content
    cost = numbers(narrow, roles["cost"][:1])[:, 0] if "cost" in roles else None
    return by_layer(content, ids_in(column_of["layers"]), cost, layers)


def kept_in(chunk: Chunk, kept: Kept) -> dict[str, pd.Series]:
    return {name: pd.Series(as_typed(chunk.cells[key])) for name, key in kept.among(chunk.cells.column_names).items()}


def _has_lists(first: Chunk, roles: Mapping[str, Sequence[str]]) -> bool:
    return "logits" in roles and holds_lists(first.cells[roles["logits"][0]])


def _without_total(chunk: Chunk, content: Content) -> Chunk:
    """A spreadsheet's last row may sum up the others, and say so where they have their ids."""
    name = chunk.cells.field(0).name
    word = chunk.cells[name][-1].as_py()
    is_class = name in (*content.sources.get("labels", ()), *content.sources.get("prediction", ()))
    if is_class or len(chunk.cells) == 1 or not isinstance(word, str) or plain(word) not in TOTALS:
        return chunk
    content.unused_rows.append(f"the row `{word}`")
    return replace(chunk, cells=chunk.cells[:-1], numbers=chunk.numbers[:-1])


def _read_ids(content: Content, narrow: Chunk, is_required: bool) -> None:
    name = content.sources["ids"][0]
    ids, blanks = content.identifiers[name], narrow.cells[name].is_null().to_numpy()
    if not (is_required or named_ids([name], content.file)) and (blanks.any() or len(pd.unique(ids)) < len(ids)):
        del content.sources["ids"]  # Only its first rows looked like ids.
    elif blanks.any():
        raise LayerlensError(f"{narrow.place(blanks.argmax())} has no `{name}`.")
    else:
        content.ids = ids


def _is_bare_matrix(file: Path) -> bool:
    """As numpy.savetxt writes one: no header, and no column of whole numbers, which could be labels or ids."""
    if format_suffix(file) not in DELIMITED_SUFFIXES:
        return False
    layout = layout_of(file)
    if not layout.first or not all(NUMBER.fullmatch(cell) for cell in layout.first):
        return False
    if None not in map(whole_number, layout.first):
        return False
    columns = [numbers_or_none(column) for column in next(read_chunks(file, header=False)).cells.columns]
    return all(values is not None and (values != values.round()).any() for values in columns)


def labels_in(chunk: Chunk, names: Sequence[str]) -> np.ndarray:
    """From a column of labels or of one-hot lists, or from a one-hot column per class, which gives the class's name."""
    if len(names) == 1:
        column = chunk.cells[names[0]]
        return _hot_places(lists(chunk, names[0])) if holds_lists(column) else as_typed(column)
    hot = np.empty((len(chunk.cells), len(names)))
    for at, name in enumerate(names):
        texts, places = distinct_texts(as_typed(chunk.cells[name]))
        hot[:, at] = np.array([class_number(text or "0") for text in texts], float)[places]
    return np.array([*map(class_of, names), None], object)[np.maximum(_hot_places(hot), -1)]


def _hot_places(rows: np.ndarray) -> np.ndarray:
    return label_column(rows, len(rows))


def _possible_identifiers(first: Chunk, unused: list[str]) -> list[str]:
    named = [*columns_for(unused, "ids"), *columns_for(unused, "file")]
    found = []
    for name in dict.fromkeys(named + unused):
        column = first.cells[name]
        if not holds_plain_values(column):
            continue
        values = numbers_or_none(column)
        if values is None or (values == values.round()).all():
            found.append(name)
    return found[:MAX_IDENTIFIERS]


def _read_logits(content: Content, first: Chunk, chunks: Iterator[Chunk]) -> None:
    """From a column of lists per layer, or a column of numbers per class."""
    names = content.sources["logits"]
    if _has_lists(first, content.sources):
        length = lists(first, names[0]).shape[1]
        logits = spilled(np.stack([lists(chunk, name, length) for name in names], axis=1) for chunk in chunks)
        content.logits, content.layers = logits.swapaxes(0, 1), names if len(names) > 1 else None
        return
    content.logits = spilled(numbers(chunk, names) for chunk in chunks)[None]
    if len(names) > 1:
        content.column_classes = _classes_of(names)
        places = pd.Index(first.cells.column_names).get_indexer(names)
        content.has_columns_shuffled = bool((np.diff(places) < 0).any())


def _classes_of(names: list[str]) -> list[str]:
    """What is left of each name without the part that all share."""
    parts = [split_name(name) for name in names]
    if all(parts) and len({part.word for part in parts if part}) == 1:
        return list(map(class_of, names))
    return names
