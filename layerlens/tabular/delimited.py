"""CSV as programs and spreadsheets save it. Arrow parses it, and guesses no column's type."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from layerlens.analysis.parallel import thread_count, thread_map
from layerlens.errors import LayerlensError
from layerlens.files.access import reading
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.layout import Layout, find_layout
from layerlens.tabular.names import ROW_INDEX
from layerlens.tabular.text import open_text

TOP_LINES, TOP_CHARACTERS = 50, 1 << 19
FIRST_CHUNK_BYTES, CHUNK_BYTES = 1 << 20, 2 << 20
# Each column of each chunk has a fixed cost, so a wide table is read in larger chunks.
CHUNK_BYTES_PER_COLUMN, MAX_CHUNK_BYTES = 8192, 16 << 20
LINES_IN_A_CELL = 10_000
PADDING = " \t\n\0\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}"
# Memory grows with each, and one reads the file for all.
MAX_THREADS = 4
BLANK = pa.scalar(None, pa.string())


class _Block(NamedTuple):
    """Whole rows."""

    text: str
    encoded: bytes
    first_line: int
    line_count: int


def delimited_chunks(path: Path, named: Iterable[str], header: bool, numeric: Collection[str]) -> Iterator[Chunk]:
    top = _top_lines(path)
    layout = find_layout(top, named)
    if not layout.first:
        raise LayerlensError(f"{path} has no rows.")
    names = _column_names(layout) if header else [str(at) for at in range(layout.width)]
    has_padded_quotes = any(f'{layout.separator} "' in line for line in top)
    as_text = {str(at): pa.string() for at in range(layout.width)}
    as_numbers = as_text | {str(at): pa.float32() for at, name in enumerate(names) if name in numeric}

    def read(block: _Block) -> Chunk:
        with reading(path):
            try:
                parsed, lines = _parse(block, layout, as_numbers, path)
            except pa.ArrowInvalid:
                parsed, lines = _parse(block, layout, as_text, path)
        columns = [_tidy(c, has_padded_quotes) if pa.types.is_string(c.type) else c for c in parsed.columns]
        for extra in columns[len(names) :]:
            if extra.null_count < len(extra):
                raise _uneven(path, lines[pc.index(extra.is_valid(), True).as_py()], layout.width, len(names))
        cells = pa.table(columns[: len(names)], names=names)
        is_skipped = _rows_equal_to(cells, [None] * len(names))
        if header and len(names) > 1:
            # Files that were joined repeat their header.
            is_skipped |= _rows_equal_to(cells, [name or None for name in layout.first])
        return Chunk(cells.filter(~is_skipped) if is_skipped.any() else cells, lines[~is_skipped], path)

    size = min(max(CHUNK_BYTES, CHUNK_BYTES_PER_COLUMN * layout.width), MAX_CHUNK_BYTES)
    blocks = _blocks(path, layout.skipped + header, size)
    # The first alone, since a caller may want no more than a look at it.
    yield from map(read, islice(blocks, 1))
    yield from thread_map(read, blocks, min(thread_count(), MAX_THREADS))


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


def _blocks(path: Path, skipped: int, size: int) -> Iterator[_Block]:
    """Arrow's own streaming reads ahead in threads, which crash Python if it exits on an error in the first rows."""
    with open_text(path) as text:
        deque(islice(text, skipped), 0)
        line = skipped + 1
        while start := text.read(size if line > skipped + 1 else min(size, FIRST_CHUNK_BYTES)):
            parts = [start, text.readline()]
            quotes = sum(part.count('"') for part in parts if '"' in part)
            while quotes % 2 and len(parts) < LINES_IN_A_CELL and (more := text.readline()):
                parts.append(more)
                quotes += more.count('"')
            rows = "".join(parts)
            rows = rows if rows.endswith("\n") else rows + "\n"
            encoded = rows.encode()
            # NumPy counts several times faster than str does, and lets the parsing threads run meanwhile.
            block = _Block(rows, encoded, line, int(np.count_nonzero(np.frombuffer(encoded, np.uint8) == ord("\n"))))
            yield block
            line += block.line_count


def _parse(block: _Block, layout: Layout, types: dict[str, pa.DataType], path: Path) -> tuple[pa.Table, np.ndarray]:
    """Rows of `layout.width` cells, and their line numbers."""
    uneven: list[csv.InvalidRow] = []

    def set_aside(row: csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    content = block.encoded
    cells = csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=list(types)),
        csv.ParseOptions(
            delimiter=layout.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        csv.ConvertOptions(column_types=types, null_values=[""], check_utf8=False),
    )
    lines = block.first_line + np.arange(len(cells) + len(uneven))
    if '"' in block.text and (len(lines) < block.line_count or block.text.count('"') % 2):
        _require_closed_quotes(block.text, block.first_line, layout.separator, path)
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
    column = pc.utf8_trim(column, PADDING)
    is_blank = pc.binary_length(column).to_numpy() == 0
    return pc.if_else(is_blank, BLANK, column) if is_blank.any() else column


def _rows_equal_to(cells: pa.Table, row: list[str | None]) -> np.ndarray:
    is_equal = np.ones(len(cells), bool)
    for at, value in zip(range(cells.num_columns), row, strict=False):
        column = cells.column(at)
        if value is not None and not pa.types.is_string(column.type):
            return np.zeros(len(cells), bool)
        is_equal &= (column.is_null() if value is None else pc.equal(column, value).fill_null(False)).to_numpy()
        if not is_equal.any():
            break
    return is_equal
