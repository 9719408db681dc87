"""The `test` samples divided by class or by a column, for the tables that take `by`."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.estimates import Parts
from layerlens.errors import LayerlensError, some
from layerlens.trace import BaseTrace, Trace
from layerlens.trace.full_model import full_predictions

# Numbers or dates with more distinct values than this are cut into ranges.
MOST_NUMBERS, RANGES = 20, 5
# Beyond this many, the rarest values of a column are pooled.
MOST_VALUES = 100
ISO_DATE = r"\d{4}-\d\d-\d\d"
MISSING, OTHER = "(missing)", "(other)"


@dataclass(frozen=True)
class Breakdown:
    """`parts.part` gives each `test` sample's place in `values`. With no `by`, all the samples are one part."""

    by: str | None
    values: tuple[str, ...]
    parts: Parts

    def frame(self, within: pd.DataFrame | None = None, **columns: Any) -> pd.DataFrame:
        """A row for each value, or for each value and row of `within`. Only a real breakdown has `by` and `value`."""
        within = pd.DataFrame(index=[0]) if within is None else within
        frame = within.iloc[np.tile(np.arange(len(within)), len(self.values))].reset_index(drop=True)
        keys = {} if self.by is None else {"by": self.by, "value": np.repeat(self.values, len(within))}
        return pd.DataFrame({**keys, **frame, **columns}, index=frame.index)


def breakdown(trace: BaseTrace, by: str | None) -> Breakdown:
    """Divide the `test` samples.

    `by` is `class`, `prediction`, `group` or a column of the metadata. `COLUMN:4` cuts numbers into four ranges,
    and `COLUMN:all` keeps every value apart.
    """
    if by is not None and not isinstance(by, str):
        raise LayerlensError(f"`by` takes the name of one column, but got {type(by).__name__}.")
    return trace.cached(("breakdown", by), lambda: _breakdown(trace, by))


def _breakdown(trace: BaseTrace, by: str | None) -> Breakdown:
    rows = trace.required_rows("test")
    codes, names = (np.zeros(len(rows), np.intp), [""]) if by is None else _coded(trace, by, rows)
    # The code -1 is for a missing value, which goes last.
    present, part = np.unique(np.where(codes < 0, len(names), codes), return_inverse=True)
    names = [*names, _unused(MISSING, names)]
    return Breakdown(by, tuple(names[code] for code in present), Parts(part, len(present), _dependent(trace, rows)))


def _dependent(trace: BaseTrace, rows: np.ndarray) -> np.ndarray | None:
    """The samples' units, or None if each is its own."""
    units = trace.units()[rows]
    return None if pd.Index(units).is_unique else units


def _coded(trace: BaseTrace, by: str, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    columns = {} if trace.metadata is None else dict(trace.metadata.items())
    if trace.groups is not None:
        # As categories, since groups that are numbered are never cut into ranges.
        columns.setdefault("group", pd.Series(trace.groups, dtype="category"))
    if by in columns:
        return _column_codes(columns[by].iloc[rows], by, None)
    if isinstance(trace, Trace) and by in ("class", "label", "prediction"):
        if by != "prediction" and not trace.has_answer[rows].any():
            raise LayerlensError(f"The `test` samples have no labels, so no {by}. Use `--by prediction`.")
        return full_predictions(trace, "test") if by == "prediction" else trace.labels[rows], list(trace.classes)
    name, _, how = by.rpartition(":")
    if name in columns:
        return _column_codes(columns[name].iloc[rows], name, how)
    choices = dict.fromkeys([*(("class", "prediction") if isinstance(trace, Trace) else ()), *columns])
    raise LayerlensError(
        f"The trace has no column {by!r} to divide its samples by. It has: {some(choices)}. "
        "A column of your data is kept with `--keep COLUMN`, or with `metadata=` in Python."
    )


def _column_codes(column: pd.Series, name: str, how: str | None) -> tuple[np.ndarray, list[str]]:
    column = _typed(column)
    has_order = column.dtype.kind in "iufMm"
    if how == "all":
        return _most_common(column, len(column))
    if how is None:
        is_cut = has_order and column.nunique() > MOST_NUMBERS
        return _ranges(column, RANGES) if is_cut else _most_common(column, MOST_VALUES)
    if not (has_order and how.isdecimal() and int(how) > 0):
        forms = f"`{name}:all`, or a count of ranges such as `{name}:4`" if has_order else f"`{name}:all`"
        raise LayerlensError(f"Cannot divide by `{name}:{how}`. Use `{name}`, {forms}.")
    return _ranges(column, int(how))


def _typed(column: pd.Series) -> pd.Series:
    """Whole numbers with gaps arrive as objects, and the dates of a CSV file as text."""
    column = column.convert_dtypes() if column.dtype == object else column
    if column.dtype.kind == "O" and column.dropna().astype(str).str.match(ISO_DATE).all():
        with suppress(ValueError):
            return pd.to_datetime(column.astype("string"), format="ISO8601")
    return column


def _most_common(column: pd.Series, most: int) -> tuple[np.ndarray, list[str]]:
    """The values in their order, with all but the `most` commonest pooled."""
    if column.dtype == object:
        column = column.map(str, na_action="ignore")
    codes, values = pd.factorize(column, sort=True)
    names = [_text(value) for value in values]
    if len(names) <= most:
        return codes, names
    kept = np.sort(np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[:most])
    places = np.full(len(names), most)
    places[kept] = np.arange(most)
    return np.where(codes < 0, -1, places[codes]), [*(names[code] for code in kept), _unused(OTHER, names)]


def _ranges(column: pd.Series, count: int) -> tuple[np.ndarray, list[str]]:
    """Of about equal size. Equal values share a range, which is named by its lowest and highest."""
    codes, values = pd.factorize(column, sort=True)
    sizes = np.bincount(codes[codes >= 0], minlength=len(values))
    wanted = (np.cumsum(sizes) - sizes / 2) * count // max(sizes.sum(), 1)
    _, firsts, places = np.unique(wanted, return_index=True, return_inverse=True)
    ends = [(values[first], values[last - 1]) for first, last in zip(firsts, [*firsts[1:], len(values)], strict=False)]

    def are_apart(digits: int) -> bool:
        has_starts = len({_text(low, digits) for low, _ in ends}) == len(ends)
        return has_starts and all(low == high or _text(low, digits) != _text(high, digits) for low, high in ends)

    digits = next(filter(are_apart, range(3, 17)), None)
    names = [" to ".join(dict.fromkeys(_text(end, digits) for end in pair)) for pair in ends]
    return np.append(places, -1)[codes], names


def _text(value: Any, digits: int | None = None) -> str:
    """Whole numbers that became floats beside a missing value lose their `.0`, and dates their midnight."""
    if isinstance(value, float | np.floating):
        # Rounding never reaches the digits before the point.
        precision = digits and max(digits, len(f"{abs(float(value)):.0f}"))
        return np.format_float_positional(value, precision, fractional=False, trim="-")
    return str(value).removesuffix(" 00:00:00") if isinstance(value, pd.Timestamp) else str(value)


def _unused(name: str, names: list[str]) -> str:
    while name in names:
        name = f"({name})"
    return name
