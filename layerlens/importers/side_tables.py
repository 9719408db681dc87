"""A small file beside the outputs, as a table: it may have a header or none, and one column or several."""

import csv
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from layerlens.errors import LayerlensError
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.delimited import layout_of
from layerlens.tabular.layout import NUMBER, ONE_COLUMN
from layerlens.tabular.names import ALIASES, plain
from layerlens.tabular.reading import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES, joined, read_chunks
from layerlens.tabular.text import format_suffix, open_text

PAIR = re.compile(r"([^\s,;]*?\d[^\s,;]*?|[^\s,;]+\.\w+)(?:[,;]|:?\s)\s*(.+)")
LIST_SUFFIXES = (".txt", ".names", ".labels", ".lst", "")


def read_side_table(file: Path, named: Sequence[str], count: int | None) -> Chunk | list[str]:
    """The table, or the lines of a file that has one value on each. `named` are more names that a header may have."""
    suffix = format_suffix(file)
    if suffix in PARQUET_SUFFIXES + JSON_LINES_SUFFIXES:
        return joined(list(read_chunks(file)))
    with open_text(file) as text:
        lines = text.readlines()
    layout = layout_of(file, named)
    filled = [line.strip() for line in lines if line.strip()]
    if not filled:
        raise LayerlensError(f"{file} is empty.")
    # In a list, a comma is part of a name, as in "tench, Tinca tinca".
    is_evident = layout.known_names > 1 or layout.separator == "\t" or not layout.first[0]
    is_evident = is_evident or any(NUMBER.fullmatch(cell) for cell in layout.first) or len(filled) == 1
    is_list = suffix in LIST_SUFFIXES or (not layout.known_names and all(", " in line for line in filled))
    if layout.separator == ONE_COLUMN or (is_list and not is_evident):
        return [_unquoted(line.strip()) for line in lines]
    bare = joined(list(read_chunks(file, named, header=False)))
    used = [name for name in bare.cells.column_names if bare.cells[name].null_count < len(bare.cells)]
    if len(used) == 1:
        # The others come from separators at the ends of lines.
        values = np.full(bare.numbers[-1], "", object)
        values[bare.numbers - 1] = bare.cells[used[0]].to_numpy()
        return values.tolist()
    bare = replace(bare, cells=bare.cells.select(used))
    return joined(list(read_chunks(file, named))) if _has_header(bare.cells, named, count) else bare


def _unquoted(line: str) -> str:
    if line.startswith('"') and len(cells := next(csv.reader([line]))) and not any(cells[1:]):
        return cells[0].strip()
    return line.rstrip(",;")


def split_pairs(lines: list[str]) -> tuple[list[str], list[str]] | None:
    """The two parts of lines such as `img7.jpg 3` or `3: tabby cat`, if no first part is repeated."""
    pairs = [PAIR.fullmatch(line) for line in lines if line]
    firsts, rests = [pair[1] for pair in pairs if pair], [pair[2] for pair in pairs if pair]
    return (firsts, rests) if len(set(firsts)) == len(pairs) > 1 else None


def _has_header(cells: pa.Table, named: Sequence[str], count: int | None) -> bool:
    known = {*(name for names in ALIASES.values() for name in names), *map(plain, named)}
    columns = [column.to_pylist() for column in cells.columns]
    if len(cells) == 1:
        return False
    if columns[0][0] is None or sum(plain(top or "") in known for top, *_ in columns) > 1:
        return True
    if count == len(cells) - 1 and [top for top, *_ in columns] == [str(at) for at in range(len(columns))]:
        return True  # As pandas heads columns that have no names.
    for top, *below in columns:
        if top is None or NUMBER.fullmatch(top) or top in below:
            continue
        if plain(top) in known or all(NUMBER.fullmatch(cell) for cell in below if cell):
            return True
    return count == len(cells) - 1 and not any(top in below for top, *below in columns)


def without_heading(lines: list[str], headings: Sequence[str], count: int | None) -> list[str]:
    """The values of a list, without a title or a header above them. Blank lines among them are kept."""
    filled = [at for at, line in enumerate(lines) if line]
    for at in filled[:5]:
        # A value may be called `y` or `name` too, but then it comes again, or is needed to make up the count.
        is_surplus = at == filled[0] and len(filled) - 1 == count
        is_value = lines[at] in lines[at + 1 :] or (at != filled[0] and len(filled) == count)
        if plain(lines[at]) in headings and (is_surplus or not is_value):
            return lines[at + 1 :]
    if count is not None and len(filled) > count:
        start = filled[-count - 1] + 1
        is_titled = not lines[start] and len(filled) - count <= 3
        is_word_above_numbers = not NUMBER.fullmatch(lines[start - 1]) and all(
            NUMBER.fullmatch(lines[at]) for at in filled[-count:]
        )
        if is_titled or (is_word_above_numbers and len(filled) - count <= 3):
            return lines[start:]
    return lines


def read_json_text(file: Path) -> Any:
    with open_text(file) as text:
        return json.load(text)
