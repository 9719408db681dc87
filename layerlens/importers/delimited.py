"""CSV as pandas or a spreadsheet saves it: any common separator, a title above the header, empty rows."""

import csv
import io
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import pandas as pd

from layerlens.errors import LayerlensError
from layerlens.importers.roles import ALIASES, plain
from layerlens.store.files import reading

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50


def read_text(file: Path) -> str:
    with reading(file):
        try:
            return file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise LayerlensError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from error


def read_delimited(file: Path, chosen: Iterable[str]) -> pd.DataFrame:
    """Every cell as stripped text, indexed by line number. `chosen` are column names that the user gave."""
    text = read_text(file)
    known = {alias for aliases in ALIASES.values() for alias in aliases} | {
        plain(n) for c in chosen for n in c.split(",")
    }
    separator, skipped = _find_header(text, known)
    try:
        reader = csv.reader(
            islice(io.StringIO(text), skipped, None), delimiter=separator, skipinitialspace=True, strict=True
        )
        numbered = [(skipped + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise LayerlensError(f"Cannot read line {skipped + reader.line_num} of {file}: {error}.") from error
    rows = {line: cells for line, cells in numbered if any(cells)}
    if len(rows) < 2:
        raise LayerlensError(f"{file} has no rows below its header.")
    header = rows.pop(min(rows))
    width = max(at for at, name in enumerate(header) if name) + 1
    for line, cells in rows.items():
        if len(cells) < width or any(cells[width:]):
            raise LayerlensError(f"Line {line} of {file} has {len(cells)} values, but its header has {width}.")
    rows = {line: cells[:width] for line, cells in rows.items() if cells != header}
    frame = pd.DataFrame(list(rows.values()), list(rows), header[:width], dtype=object).rename_axis("line")
    # The nameless column is the index that pandas wrote.
    return frame.loc[:, frame.columns != ""]


def _find_header(text: str, known: set[str]) -> tuple[str, int]:
    """The separator, and the count of lines above the header: the first line with the most known names."""

    def merit(separator: str, number: int) -> tuple[int, bool, int, int]:
        cells = [plain(cell) for cell in lines[number].split(separator) if cell.strip()]
        return len(known.intersection(cells)), len(cells) > 1, -number, len(cells)

    lines = list(islice(io.StringIO(text), HEADER_WITHIN)) or [""]
    return max(
        ((separator, number) for separator in SEPARATORS for number in range(len(lines))), key=lambda pair: merit(*pair)
    )
