"""CSV as pandas or a spreadsheet saves it: any common separator, a title above the header, empty rows."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from layerlens.errors import LayerlensError
from layerlens.files.access import reading
from layerlens.importers.roles import ALIASES, plain

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50
CHUNK_CHARACTERS = 1 << 22


@contextmanager
def opened_text(file: Path) -> Iterator[TextIO]:
    with reading(file), file.open(encoding="utf-8-sig") as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            raise LayerlensError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from error


def read_delimited_chunks(file: Path, chosen: Iterable[str]) -> Iterator[pd.DataFrame]:
    """A few rows at a time: stripped text, indexed by line number. `chosen` are column names that the user gave."""
    known = {*chain.from_iterable(ALIASES.values()), *(plain(name) for text in chosen for name in text.split(","))}
    with opened_text(file) as text:
        separator, skipped = _find_header(top := list(islice(text, HEADER_WITHIN)) or [""], known)
        rows = _rows(chain(top[skipped:], text), separator, skipped, file)
        _, header = next(rows, (0, []))
        width = max((at + 1 for at, name in enumerate(header) if name), default=0)
        below = (row for row in rows if row[1] != header)
        if (first := next(below, None)) is None:
            raise LayerlensError(f"{file} has no rows below its header.")
        count = CHUNK_CHARACTERS // max(1, *map(len, top))
        while first:
            frame = _frame(chain([first], islice(below, count)), header[:width], file)
            # The nameless column is the index that pandas wrote.
            yield frame.loc[:, frame.columns != ""]
            first = next(below, None)


def _frame(rows: Iterable[tuple[int, list[str]]], names: list[str], file: Path) -> pd.DataFrame:
    # One flat list, because a list per row would keep the garbage collector busy.
    lines, flat, width = [], [], len(names)
    for line, cells in rows:
        if len(cells) != width:
            if len(cells) < width or any(cells[width:]):
                raise LayerlensError(f"Line {line} of {file} has {len(cells)} values, but its header has {width}.")
            del cells[width:]
        lines.append(line)
        flat += cells
    table = np.fromiter(flat, object, len(flat)).reshape(-1, width)
    return pd.DataFrame(table, pd.Index(np.array(lines), name="line"), names, object, copy=False)


def _rows(lines: Iterable[str], separator: str, skipped: int, file: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line that has any."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield skipped + reader.line_num, cells
    except csv.Error as error:
        raise LayerlensError(f"Cannot read line {skipped + reader.line_num} of {file}: {error}.") from error


def _find_header(lines: list[str], known: set[str]) -> tuple[str, int]:
    """The separator, and the count of lines above the header: the first line with the most known names."""

    def merit(separator: str, number: int) -> tuple[int, bool, int, int]:
        cells = [plain(cell) for cell in lines[number].split(separator) if cell.strip()]
        return len(known.intersection(cells)), len(cells) > 1, -number, len(cells)

    return max(
        ((separator, number) for separator in SEPARATORS for number in range(len(lines))), key=lambda pair: merit(*pair)
    )
