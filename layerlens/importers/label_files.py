"""Labels in a file of their own: an array, a table, JSON, or one per line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerlens.errors import LayerlensError
from layerlens.importers.bundles import BUNDLE_SUFFIXES, identifiers_among, kept_arrays, read_bundle
from layerlens.importers.cells import as_ids, holds_plain_values, ids_in, is_text
from layerlens.importers.ordering import numbered_order
from layerlens.importers.roles import ask_for
from layerlens.importers.side_tables import read_json_text, read_side_table, split_pairs, without_heading
from layerlens.importers.table_roles import is_zero_or_one, one_hot_family
from layerlens.importers.tables import kept_in, labels_in
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.columns import whole_number
from layerlens.tabular.kept import Kept
from layerlens.tabular.names import ALIASES, ROW_INDEX, find_column, plain
from layerlens.tabular.text import format_suffix
from layerlens.trace.labels import label_column


@dataclass(frozen=True)
class LabelFile:
    """`identifiers` are its other columns. `untyped` says that a name and a number look alike in it."""

    labels: np.ndarray
    identifiers: Mapping[str, np.ndarray] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    untyped: bool = False
    kept: Mapping[str, pd.Series] = field(default_factory=dict)


def read_label_file(file: Path, chosen: str | None, count: int | None, kept: Kept) -> LabelFile:
    """`chosen` is the user's name for its key or column, and `count` is the number of samples, if that is known."""
    if format_suffix(file) == ".json":
        return _from_json(read_json_text(file), chosen, file, kept)
    if format_suffix(file) in BUNDLE_SUFFIXES:
        return _from_arrays(read_bundle(file), chosen, file, kept)
    table = read_side_table(file, [*filter(None, [chosen]), *kept.names], count)
    if isinstance(table, Chunk):
        return _from_table(table, chosen, count, kept)
    lines = _from_lines(table, chosen, count, file)
    if pairs := split_pairs(lines):
        ids, labels = pairs
        if len(set(labels)) < len(labels) or None not in map(whole_number, labels):
            return LabelFile(np.array(labels, object), {"0": as_ids(np.array(ids, object))}, untyped=True)
    return LabelFile(np.array(lines, object), untyped=True)


def _from_json(content: Any, chosen: str | None, file: Path, kept: Kept) -> LabelFile:
    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        content = pd.DataFrame(content, dtype=object).to_dict("list")
    if isinstance(content, list):
        return _from_arrays({"": content}, None, file, kept)
    if not isinstance(content, dict) or not content:
        raise LayerlensError(f"{file} must hold a list of the labels, or an object from each id to its label.")
    if any(isinstance(value, list | dict) for value in content.values()):
        return _from_arrays(content, chosen, file, kept)
    return LabelFile(np.array(list(content.values()), object), {"id": as_ids(np.array(list(content), object))})


def _from_arrays(content: dict[str, Any], chosen: str | None, file: Path, kept: Kept) -> LabelFile:
    name = next(iter(content)) if len(content) == 1 else find_column(content, "labels", chosen, where=file)
    if name is None:
        raise ask_for("labels", content, file)
    labels = label_column(content[name])
    others = {key: values for key, values in content.items() if key != name}
    return LabelFile(
        labels, identifiers_among(others, len(labels)), [name] if name else [], kept=kept_arrays(content, kept)
    )


def _from_lines(lines: list[str], chosen: str | None, count: int | None, file: Path) -> list[str]:
    lines = without_heading(lines, [*ALIASES["labels"], plain(chosen or "label")], count)
    filled = [line for line in lines if line]
    # pandas heads a Series that has no name with 0.
    if format_suffix(file) == ".csv" and lines[:1] == ["0"] and count is not None and len(filled) != count:
        is_one_more = count + 1 in (len(filled), len(lines))
        lines, filled = (lines[1:], filled[1:]) if is_one_more else (lines, filled)
    if count is None or len(filled) == count or len(filled) == len(lines):
        return filled
    # The count shows that the blank lines are samples with no label, unless those at the end could be either.
    return lines[:count] if len(lines) >= count and not any(lines[count:]) else filled


def _from_table(table: Chunk, chosen: str | None, count: int | None, kept: Kept) -> LabelFile:
    cells, names = table.cells, table.cells.column_names
    if len(cells) == 1 and len(names) == count:
        return LabelFile(np.array([column[0].as_py() for column in cells.columns], object), untyped=True)
    if chosen and "," in chosen and chosen not in names:
        sources = [str(find_column(names, "labels", name, where=table.file)) for name in chosen.split(",")]
    elif found := find_column(names, "labels", chosen, where=table.file):
        sources = [found]
    else:
        sources = one_hot_family(table, names) or _unnamed_labels(table, kept)
    others = [name for name in names if name not in sources and holds_plain_values(cells[name])]
    identifiers = {name: ids_in(cells[name]) for name in others}
    return LabelFile(labels_in(table, sources), identifiers, sources, is_text(cells[sources[0]]), kept_in(table, kept))


def _unnamed_labels(table: Chunk, kept: Kept) -> list[str]:
    """The one column that cannot be anything else, or a one-hot column per class."""
    names = table.cells.column_names
    known = {name for aliases in ALIASES.values() for name in aliases}
    free = [name for name in names if name != ROW_INDEX and plain(name) not in known and name not in kept]
    if len(free) > 1:
        free = [name for name in free if len(table.cells[name].unique()) < len(table.cells)]
    if len(free) == 1:
        return free
    if free and all(is_zero_or_one(table, name) for name in free):
        return numbered_order(free) or free
    raise ask_for("labels", names, table.file)
