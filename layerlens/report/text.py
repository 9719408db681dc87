"""Paragraphs and tables as text for a terminal."""

import re
import textwrap
from collections.abc import Mapping
from itertools import islice

import pandas as pd

WIDTH = 100
# Stands for a space that must not break a line, so that a command can be copied whole.
GLUE = "\0"


def wrapped(text: str, indent: str = "", *, hanging: bool = False) -> str:
    glued = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", GLUE), text)
    later = indent + "  " * hanging
    wrapper = textwrap.TextWrapper(WIDTH, indent, later, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(glued).replace(GLUE, " ")


def grid(frame: pd.DataFrame, formats: Mapping[str, tuple[str, str]]) -> str:
    """The columns of `frame` that `formats` gives a heading and a format for."""
    columns = [
        [heading, *("-" if pd.isna(value) else format(value, spec) for value in frame[name])]
        for name, (heading, spec) in formats.items()
        if name in frame
    ]
    specs = [spec for name, (_, spec) in formats.items() if name in frame]
    padded = [
        [(cell.ljust if spec == "s" else cell.rjust)(max(map(len, column))) for cell in column]
        for column, spec in zip(columns, specs, strict=True)
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def show_sets(frame: pd.DataFrame, limit: int | None) -> str:
    """The rows of `prediction_sets(...).frame()`, for the first `limit` samples."""
    samples, lines = frame.groupby("sample_id", sort=False), []
    for sample_id, rows in islice(samples, limit):
        if "classes" in rows:
            truth, shown = (rows["label"].iloc[0], [", ".join(classes) or "empty" for classes in rows["classes"]])
        else:
            truth = rows["target"].iloc[0]
            shown = ["empty" if row.empty else f"{row.lower:.4g} to {row.upper:.4g}" for row in rows.itertuples()]
        formats = {"layer": ("layer", "d"), "name": ("name", "s"), "shown": ("set", "s")}
        lines.append(f"Sample {sample_id}" + (f", truly {truth}" if pd.notna(truth) else ""))
        lines.append(grid(rows.assign(shown=shown), formats) + "\n")
    if limit and len(samples) > limit:
        lines.append(f"And {len(samples) - limit:,} more. Name samples by their ids, or write them all with -o FILE.")
    return "\n".join(lines).rstrip()
