"""Where the table in a text file starts, and what separates its cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from layerlens.tabular.names import ALIASES, plain

# The comma comes last, since it is also found inside numbers and names.
SEPARATORS = "\t;|,"
ONE_COLUMN = "\x1f"
NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
LONG_CELL = re.compile(r'[^\t;|,"\n]{1000,}')
LONG_QUOTED_CELL = re.compile(r'(?:^|(?<=[\t;|, ]))"\[[^"]{1000,}"')


@dataclass(frozen=True)
class Layout:
    """The table starts with `first`, after `skipped` lines, and its rows have `width` cells, blank ones included."""

    separator: str
    skipped: int
    first: list[str]
    width: int
    known_names: int
    regularity: float


def find_layout(lines: Sequence[str], named: Iterable[str] = ()) -> Layout:
    """From a file's first lines: the reading whose header has the most known names, and then the most even rows."""
    known = {*chain.from_iterable(ALIASES.values()), *(plain(name) for text in named for name in text.split(","))}
    # The csv module takes no long cells, and only their number matters here.
    lines = [LONG_CELL.sub("...", LONG_QUOTED_CELL.sub("...", line)) if len(line) > 50_000 else line for line in lines]
    layouts = [_layout(lines, separator, known) for separator in SEPARATORS]
    best = max(layouts, key=lambda layout: (layout.known_names, layout.regularity))
    if len(best.first) > 1 and (best.known_names or best.regularity > 0.5):
        return best
    single, spaced = _layout(lines, ONE_COLUMN, known), _layout(lines, " ", known)
    is_evident = spaced.known_names > 1 or all(NUMBER.fullmatch(cell) for cell in spaced.first)
    return spaced if is_evident and spaced.regularity > 0.5 and not single.known_names else single


def _layout(lines: Sequence[str], separator: str, known: set[str]) -> Layout:
    rows = _rows(lines, separator)
    if not rows:
        return Layout(separator, 0, [], 0, 0, 0)
    usual = _commonest(_extent(cells) for cells in rows.values())
    names_in = {line: sum(_is_known(cell, known) for cell in cells) for line, cells in rows.items()}
    start = next(line for line, cells in rows.items() if _extent(cells) >= usual)
    for line, cells in rows.items():
        # One known word among other cells may well be a value, such as the class `y`.
        is_header = names_in[line] > 1 or names_in[line] == sum(map(bool, cells))
        is_whole = names_in[line] > 1 or len(cells) >= usual or line < start
        if is_header and is_whole and names_in[line] > names_in[start]:
            start = line
    below = [len(cells) for line, cells in rows.items() if line > start]
    width = max(_commonest(below or [0]), _extent(rows[start]))
    regularity = sum(len(cells) == width for cells in rows.values()) / len(rows) if width > 1 else 0
    return Layout(separator, start, rows[start], width, names_in[start], regularity)


def _is_known(cell: str, known: set[str]) -> bool:
    return cell[:1] not in "-0123456789" and plain(cell) in known


def _rows(lines: Sequence[str], separator: str) -> dict[int, list[str]]:
    """The cells of each row that has any, by the count of lines above it."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator not in " \t")
    rows, above = {}, 0
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (above == 0 and lines[0].lower().startswith("sep=")):
                rows[above] = cells
            above = reader.line_num
    except csv.Error:
        pass  # A quote that the wrong separator leaves open. The rows before it are enough to judge by.
    return rows


def _extent(cells: list[str]) -> int:
    return max(at + 1 for at, cell in enumerate(cells) if cell)


def _commonest(counts: Iterable[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))
