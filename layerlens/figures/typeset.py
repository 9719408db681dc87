"""A table for print, as booktabs LaTeX, Markdown or CSV. Users' names stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from layerlens.figures.digits import beside_target, number
from layerlens.tables.measures import has_values

Row = dict[str, Any]

LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {
        char: f"\\text{name}{{}}"
        for char, name in zip(
            "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
        )
    }
    | {"[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "\n": " ", "\r": " ", "\N{EN DASH}": "--"}
)
NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+%?( ± [\d.]+| to [-+]?[\d.]+)?|")
# More rows than this would run off a page, so the table is set to break across pages.
ROWS_ON_A_PAGE = 40
COMPACT = r"\small\setlength{\tabcolsep}{4pt}\setlength{\belowcaptionskip}{4pt}"


class Miss(str):
    """A figure that misses its target: red in LaTeX and HTML, and marked with a word elsewhere."""


class Blank(str):
    """A cell with no value: a dash in print, and empty in CSV."""


BLANK = Blank("\N{EN DASH}")


@dataclass(frozen=True)
class Printed:
    """A table of finished text. `note` and `sample_size` are sentences after the caption. `name` labels it."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    note: str = ""
    sample_size: str = ""
    name: str = ""

    @property
    def numeric(self) -> list[bool]:
        return [
            all(isinstance(row[at], Blank) or NUMBER.fullmatch(row[at]) for row in self.rows)
            for at in range(len(self.header))
        ]

    @property
    def full_caption(self) -> str:
        return " ".join(filter(None, (self.caption, self.note, self.sample_size)))


def latex(table: Printed) -> str:
    def cell(text: str) -> str:
        escaped = text.translate(LATEX_ESCAPES)
        if NUMBER.fullmatch(text):
            escaped = escaped.replace("-", "$-$")
        return rf"\textcolor{{red}}{{{escaped}}}" if isinstance(text, Miss) else escaped

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(cell, cells)) + r" \\"

    columns = "".join("r" if numeric else "l" for numeric in table.numeric)
    caption = rf"\caption{{{table.full_caption.translate(LATEX_ESCAPES)}}}\label{{tab:{table.name}}}"
    head, body = [r"\toprule", line(table.header), r"\midrule"], [*map(line, table.rows), r"\bottomrule"]
    if len(table.rows) > ROWS_ON_A_PAGE:
        packages = "booktabs,longtable,xcolor"
        opening = ["{" + COMPACT, rf"\begin{{longtable}}{{{columns}}}", caption + r" \\"]
        lines = [*opening, *head, r"\endfirsthead", *head, r"\endhead", *body, r"\end{longtable}}"]
    else:
        packages = "booktabs,xcolor"
        opening = [r"\begin{table}[htbp]", r"\centering" + COMPACT, caption, rf"\begin{{tabular}}{{{columns}}}"]
        lines = [*opening, *head, *body, r"\end{tabular}", r"\end{table}"]
    return "\n".join([rf"% Needs \usepackage{{{packages}}}", *lines, ""])


def markdown(table: Printed) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(escaped(_marked(cell)) for cell in cells)} |\n"

    caption = f"{escaped(table.full_caption)}\n\n" if table.full_caption else ""
    rule = "".join("| ---: " if numeric else "| --- " for numeric in table.numeric) + "|\n"
    return "".join([caption, line(table.header), rule, *map(line, table.rows)])


def comma_separated(table: Printed) -> str:
    def inert(cell: str) -> str:
        if isinstance(cell, Blank):
            return ""
        # A spreadsheet would run text that starts like a formula.
        if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not NUMBER.fullmatch(cell):
            return f"'{cell}"
        return _marked(cell)

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        map(inert, row) for row in (table.header, *table.rows)
    )
    return text.getvalue()


def _marked(cell: str) -> str:
    return f"{cell} (miss)" if isinstance(cell, Miss) else cell


WRITERS: dict[str, Callable[[Printed], str]] = {"tex": latex, "md": markdown, "csv": comma_separated}


class Column(NamedTuple):
    """`spec` is a format of `digits`, or Python's. With `interval`, the next column has `_low` to `_high`."""

    heading: str
    spec: str = "s"
    interval: bool = False


def printed(frame: pd.DataFrame, **columns: Column) -> Printed:
    """The `columns` that have values in `frame`, to the digits that each row's `samples` support.

    A column's `_sd` follows it in its cell. Accuracies are marked where `target_met` is False.
    """
    rows, header, cells = frame.to_dict("records"), [], []
    for name, (heading, spec, interval) in columns.items():
        if not has_values(frame, name):
            continue
        header.append(heading + " (%)" * spec.endswith("%"))
        cells.append([_cell(row, name, spec) for row in rows])
        if interval and has_values(frame, f"{name}_low"):
            header.append("95% interval")
            cells.append([_interval(row, name, spec) for row in rows])
    return Printed(header, [list(row) for row in zip(*cells, strict=True)])


def _samples(row: Row) -> float | None:
    """How many samples a row rests on: only the labelled ones, where it has any."""
    return min((row[name] for name in ("samples", "labelled") if pd.notna(row.get(name)) and row[name]), default=None)


def _cell(row: Row, name: str, spec: str) -> str:
    if pd.isna(row[name]):
        return BLANK
    if name == "accuracy" and isinstance(met := row.get("target_met"), bool):
        text = beside_target(row[name], row["threshold"], _samples(row))
    else:
        met, text = True, number(row[name], spec, _samples(row))
    if pd.notna(sd := row.get(f"{name}_sd")):
        text += f" ± {number(sd, spec.lstrip('+'), row.get('samples'))}"
    return text if met else Miss(text)


def _interval(row: Row, name: str, spec: str) -> str:
    ends = row[f"{name}_low"], row[f"{name}_high"]
    return BLANK if pd.isna(ends[0]) else " to ".join(number(end, spec, _samples(row)) for end in ends)
