"""A table for print, as booktabs LaTeX, Markdown or CSV. Users' names stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {
        char: f"\\text{name}{{}}"
        for char, name in zip(
            "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
        )
    }
    | {"[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "\n": " "}
)
NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+%?( ± [\d.]+)?|")


class Miss(str):
    """A figure that misses its target: red in LaTeX and HTML, and marked with a word elsewhere."""


@dataclass(frozen=True)
class Printed:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def numeric(self) -> list[bool]:
        return [all(NUMBER.fullmatch(row[at]) for row in self.rows) for at in range(len(self.header))]


def latex(table: Printed) -> str:
    def line(cells: Sequence[str]) -> str:
        texts = (rf"\textcolor{{red}}{{{cell}}}" if isinstance(cell, Miss) else cell for cell in map(escaped, cells))
        return " & ".join(texts) + r" \\"

    def escaped(cell: str) -> str:
        return type(cell)(cell.translate(LATEX_ESCAPES))

    columns = "".join("r" if numeric else "l" for numeric in table.numeric)
    body = [r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"]
    return "\n".join(
        [r"% Needs \usepackage{booktabs,xcolor}", rf"\begin{{tabular}}{{{columns}}}", *body, "\\end{tabular}\n"]
    )


def markdown(table: Printed) -> str:
    def line(cells: Sequence[str]) -> str:
        texts = (re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(_marked(cell).split())) for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    rule = "".join("| ---: " if numeric else "| --- " for numeric in table.numeric) + "|\n"
    return "".join([line(table.header), rule, *map(line, table.rows)])


def comma_separated(table: Printed) -> str:
    def inert(cell: str) -> str:
        """A spreadsheet would run text that starts like a formula."""
        return (
            f"'{cell}"
            if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not NUMBER.fullmatch(cell)
            else _marked(cell)
        )

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        map(inert, row) for row in (table.header, *table.rows)
    )
    return text.getvalue()


def _marked(cell: str) -> str:
    return f"{cell} (miss)" if isinstance(cell, Miss) else cell


WRITERS: dict[str, Callable[[Printed], str]] = {"tex": latex, "md": markdown, "csv": comma_separated}


def printed(frame: pd.DataFrame, **columns: tuple[str, str]) -> Printed:
    """The `columns` that `frame` has, each given as (heading, format). A `%` format is printed without its sign.

    A column's `_sd` follows it, and accuracies are marked where `target_met` is False.
    """

    def cell(row: dict[str, object], name: str, spec: str) -> str:
        if pd.isna(row[name]):
            return ""
        text = format(row[name], spec)
        if pd.notna(sd := row.get(f"{name}_sd")):
            text += f" ± {format(sd, spec)}"
        text = text.replace("%", "") if spec.endswith("%") else text
        return Miss(text) if name == "accuracy" and row.get("target_met") is False else text

    present = {name: column for name, column in columns.items() if name in frame and frame[name].notna().any()}
    header = [heading + " (%)" * spec.endswith("%") for heading, spec in present.values()]
    return Printed(
        header, [[cell(row, name, spec) for name, (_, spec) in present.items()] for row in frame.to_dict("records")]
    )
