"""CSV as programs and spreadsheets save it. Arrow parses it, and every cell stays text."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from layerlens.errors import LayerlensError
from layerlens.files.access import reading
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.layout import Layout, find_layout
from layerlens.tabular.names import ROW_INDEX
from layerlens.tabular.text import open_text

TOP_LINES, TOP_CHARACTERS = 50, 1 << 19
CHUNK_BYTES = 2 << 20
# Each column of each chunk has a fixed cost, so a wide table is read in larger chunks.
CHUNK_BYTES_PER_COLUMN, MAX_CHUNK_BYTES = 4096, 16 << 20
LINES_IN_A_CELL = 10_000
BLANK = pa.scalar(None, pa.string())


def delimited_chunks(path: Path, named: Iterable[str], header: bool) -> Iterator[Chunk]:
    top = _top_lines(path)
    layout = find_layout(top, named)
    if not layout.first:
        raise LayerlensError(f"{path} has no rows.")
    names = _column_names(layout) if header else [str(at) for at in range(layout.width)]
    has_padded_quotes = any(f'{layout.separator} "' in line for line in top)
    size = min(max(CHUNK_BYTES, CHUNK_BYTES_PER_COLUMN * layout.width), MAX_CHUNK_BYTES)
    for block, first_line in _blocks(path, layout.skipped + header, size):
        parsed, lines = _parse(block, first_line, layout, path)
        columns = [_tidy(column, has_padded_quotes) for column in parsed.columns]
        for extra in columns[len(names) :]:
            if extra.null_count < len(extra):
                raise _uneven(path, lines[pc.index(extra.is_valid(), True).as_py()], layout.width, len(names))
        cells = pa.table(columns[: len(names)], names=names)
        is_skipped = _rows_equal_to(cells, [None] * len(names))
        if header and len(names) > 1:
            # Files that were joined repeat their header.
            is_skipped |= _rows_equal_to(cells, [name or None for name in layout.first])
        yield Chunk(cells.filter(~is_skipped) if is_skipped.any() else cells, lines[~is_skipped], path)


def layout_of(path: Path, named: Iterable[str] = ()) -> Layout:
    return find_layout(_top_lines(path), named)


def _top_lines(path: Path) -> list[str]:
    lines: list[str] = []
    with open_text(path) as text:
        for line in text:
            lines.append(line)
            if len(lines) == TOP_LINES or (len(lines) > 5 and sum(map(len, lines)) > TOP_CHARACTERS):
                break
    return lines


def _column_names(layout: Layout) -> list[str]:
    last = max(at for at, name in enumerate(layout.first) if name)
    return [name or (f"Unnamed: {at}" if at else ROW_INDEX) for at, name in enumerate(layout.first[: last + 1])]


def _blocks(path: Path, skipped: int, size: int) -> Iterator[tuple[str, int]]:
    """Whole rows, and the number of their first line.

    Arrow's own streaming reads ahead in threads, which crash Python if it exits on an error in the first rows.
    """
    with open_text(path) as text:
        deque(islice(text, skipped), 0)
        line = skipped + 1
        while block := text.read(size) + text.readline():
            parts, quotes = [block], block.count('"')
            while quotes % 2 and len(parts) < LINES_IN_A_CELL and (more := text.readline()):
                parts.append(more)
                quotes += more.count('"')
            block = "".join(parts).removesuffix("\n") + "\n"
            yield block, line
            line += block.count("\n")


def _parse(block: str, first_line: int, layout: Layout, path: Path) -> tuple[pa.Table, np.ndarray]:
    """Rows of `layout.width` cells, and their line numbers."""
    names = [str(at) for at in range(layout.width)]
    uneven: list[csv.InvalidRow] = []

    def set_aside(row: csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    content = block.encode()
    with reading(path):
        cells = csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    lines = first_line + np.arange(len(cells) + len(uneven))
    if '"' in block and (len(lines) < block.count("\n") or block.count('"') % 2):
        _require_closed_quotes(block, first_line, layout.separator, path)
    for row in uneven:
        if row.text.replace(layout.separator, "").strip():
            raise _uneven(path, lines[row.number - 1], row.actual_columns, layout.width)
    return cells.combine_chunks(), np.delete(lines, [row.number - 1 for row in uneven])


def _require_closed_quotes(block: str, first_line: int, separator: str, path: Path) -> None:
    """Arrow lets a stray quote swallow the rows below it."""
    sign = re.escape(separator)
    for cell in re.finditer(rf'(?:^|(?<={sign}))"(?:[^"]++|"")*+(" *(?={sign}|$))?', block, re.MULTILINE):
        if not cell[1] and "\n" in cell[0]:
            line = first_line + block.count("\n", 0, cell.start())
            raise LayerlensError(
                f"A cell in line {line} of {path} opens a quote and does not close it. "
                'Put quotes around the whole cell, and write each quote inside it as "".'
            )


def _uneven(path: Path, line: int, found: int, expected: int) -> LayerlensError:
    return LayerlensError(f"Line {line} of {path} has {found} values, but the table has {expected} columns.")


def _tidy(column: pa.ChunkedArray, has_padded_quotes: bool) -> pa.ChunkedArray:
    """Without the spaces around a cell, and missing if nothing else is in it."""
    if has_padded_quotes:
        column = pc.replace_substring_regex(column, r'^ +"(.*)" *$', r"\1")
    column = pc.utf8_trim_whitespace(column)
    is_blank = pc.binary_length(column).to_numpy() == 0
    return pc.if_else(is_blank, BLANK, column) if is_blank.any() else column


def _rows_equal_to(cells: pa.Table, row: list[str | None]) -> np.ndarray:
    is_equal = np.ones(len(cells), bool)
    for at, value in zip(range(cells.num_columns), row, strict=False):
        column = cells.column(at)
        is_equal &= (column.is_null() if value is None else pc.equal(column, value).fill_null(False)).to_numpy()
        if not is_equal.any():
            break
    return is_equal
