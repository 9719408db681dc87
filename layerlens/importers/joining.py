"""Which row of a labels file belongs to which sample. Every column that could identify a row has a say."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import folded
from layerlens.errors import LayerlensError, some
from layerlens.importers.roles import is_counter
from layerlens.tabular.columns import whole_number
from layerlens.tabular.names import ALIASES, find_column, plain

POSITION, ROW = "position", "row"
# So many values may be in two columns by chance.
FEW = 3
Columns = Mapping[str, np.ndarray]

# From exact to loose: 00007 may have lost its zeros in a spreadsheet, and a file its folder or its suffix.
SPELLINGS: tuple[Callable[[str], object], ...] = (
    str,
    lambda text: folded(text) if whole_number(text) is None else whole_number(text),
    lambda text: folded(text).replace("\\", "/").rpartition("/")[2],
    lambda text: re.sub(r"\.[a-z]\w{1,3}$", "", folded(text).replace("\\", "/").rpartition("/")[2]),
)


@dataclass(frozen=True)
class Join:
    """`rows` has the labels' row for each sample, or -1. `ours` is the outputs' column, `theirs` the labels'."""

    ours: str
    theirs: str
    rows: np.ndarray

    @property
    def is_whole(self) -> bool:
        return bool((self.rows >= 0).all())

    @property
    def is_in_order(self) -> bool:
        return np.array_equal(self.rows, np.arange(len(self.rows)))

    @property
    def option(self) -> str:
        return f"--match '{self.theirs}'" if self.ours == self.theirs else f"--match '{self.ours}={self.theirs}'"


def find_join(ours: Columns, theirs: Columns, labels: np.ndarray, match: str | None, file: Path) -> Join | None:
    """None means by position. `labels` are the file's, and `match` is the user's choice."""
    if match == POSITION:
        return None
    if match is not None:
        return _chosen_join(ours, theirs, labels, match, file)
    pairs = [(a, b) for a, b in product(ours, theirs) if _is_distinct(ours[a]) and _could_be_one(a, b, ours, theirs)]
    joins = [_join(a, b, ours[a], theirs[b], labels, file) for a, b in pairs]
    joins += _join_on_all_shared(ours, theirs, labels, file)
    firm = [join for join in joins if _is_firm(join, ours, theirs)]
    if whole := [join for join in firm if join.is_whole]:
        if other := next((j for j in whole if not _same_labels(labels[j.rows], labels[whole[0].rows])), None):
            raise LayerlensError(
                f"The rows of {file} can be matched to the samples in two ways that give different labels. "
                f"Choose with {whole[0].option} or {other.option}."
            )
        return whole[0]
    if firm:
        best = max(firm, key=lambda join: np.count_nonzero(join.rows >= 0))
        raise _no_row(best, ours, file)
    for a, b in _shared(ours, theirs):
        # One label for several samples, such as all those of a patient.
        if _is_distinct(theirs[b]) and (join := _join(a, b, ours[a], theirs[b], labels, file)).is_whole:
            return join
    return _weak_join([join for join in joins if join.is_whole], ours, theirs, file)


def _is_named_id(name: str) -> bool:
    return not is_counter(name) and plain(name) in ALIASES["ids"] + ALIASES["file"]


def _is_distinct(values: np.ndarray) -> bool:
    return len(pd.unique(values)) == len(values)


def _could_be_one(a: str, b: str, ours: Columns, theirs: Columns) -> bool:
    return _is_distinct(theirs[b]) or (_is_named_id(b) and (_is_named_id(a) or ours[a].dtype.kind == "O"))


def _is_firm(join: Join, ours: Columns, theirs: Columns) -> bool:
    """Whether the names, or text that matches, show that the two columns are the same thing."""
    if join.ours not in ours:
        return True
    if ours[join.ours].dtype.kind == theirs[join.theirs].dtype.kind == "O" and (join.rows >= 0).mean() > 0.5:
        return True
    if is_counter(join.ours) or is_counter(join.theirs):
        return False
    return plain(join.ours) == plain(join.theirs) or (_is_named_id(join.ours) and _is_named_id(join.theirs))


def _join(a: str, b: str, ours: np.ndarray, theirs: np.ndarray, labels: np.ndarray, file: Path) -> Join:
    best = Join(a, b, np.full(len(ours), -1))
    are_numbers = ours.dtype.kind in "iu" and theirs.dtype.kind in "iu"
    for spell in SPELLINGS[:1] if are_numbers else SPELLINGS:
        wanted, index = (pd.Index(x if are_numbers else [spell(str(v)) for v in x.tolist()]) for x in (ours, theirs))
        if spell is not str and (wanted.nunique() < len(pd.unique(ours)) or index.nunique() < len(pd.unique(theirs))):
            continue  # This spelling merges ids that differ.
        firsts = np.flatnonzero(~index.duplicated())
        places = index[firsts].get_indexer(wanted)
        if np.count_nonzero(places >= 0) > np.count_nonzero(best.rows >= 0):
            _require_one_label_each(index, labels, file)
            best = Join(a, b, np.where(places < 0, -1, firsts[places]))
        if best.is_whole:
            break
    return best


def _require_one_label_each(index: pd.Index, labels: np.ndarray, file: Path) -> None:
    if index.has_duplicates:
        rows = pd.DataFrame({"id": index, "label": labels}).drop_duplicates()
        if len(repeated := rows["id"][rows["id"].duplicated()]):
            raise LayerlensError(f"{file} has the id {repeated.iloc[0]} more than once, with two labels. Keep one.")


def _shared(ours: Columns, theirs: Columns) -> list[tuple[str, str]]:
    return [(a, b) for a, b in product(ours, theirs) if plain(a) == plain(b) and not is_counter(a)]


def _join_on_all_shared(ours: Columns, theirs: Columns, labels: np.ndarray, file: Path) -> list[Join]:
    """Columns such as patient and slice, which identify a row only together."""
    shared = _shared(ours, theirs)
    if len(shared) < 2 or any(_is_distinct(ours[a]) for a, _ in shared):
        return []
    our_keys, their_keys = _together([ours[a] for a, _ in shared]), _together([theirs[b] for _, b in shared])
    if not (_is_distinct(our_keys) and _is_distinct(their_keys)):
        return []
    name = " and ".join(a for a, _ in shared)
    return [_join(name, name, our_keys, their_keys, labels, file)]


def _together(columns: list[np.ndarray]) -> np.ndarray:
    return np.array([" ".join(map(str, row)) for row in zip(*columns, strict=True)], object)


def _same_labels(first: np.ndarray, second: np.ndarray) -> bool:
    return pd.Series(first).equals(pd.Series(second))


def _weak_join(joins: list[Join], ours: Columns, theirs: Columns, file: Path) -> Join | None:
    """Nothing is known to identify the rows. They go by position, unless a column speaks against it."""
    for join in joins:
        if join.is_in_order:
            continue
        # A table that numbered its own rows has them in order.
        if _is_shuffled(theirs[join.theirs]) and _is_shuffled(ours[join.ours]):
            return join
        raise LayerlensError(
            f"`{join.theirs}` in {file} has the numbers of the outputs' `{join.ours}`, in another order. Pass "
            f"{join.option} to match by them, or --match {POSITION} if the rows are in the same order already."
        )
    _refuse_columns_that_differ(ours, theirs, file)
    if not joins:
        _refuse_shuffled_row_numbers(theirs, file)
    return None


def _refuse_columns_that_differ(ours: Columns, theirs: Columns, file: Path) -> None:
    for a, b in product(ours, theirs):
        if is_counter(a) or is_counter(b) or len(ours[a]) != len(theirs[b]) or np.array_equal(ours[a], theirs[b]):
            continue
        common = set(ours[a].tolist()).intersection(theirs[b].tolist())
        if plain(a) == plain(b) or len(common) > max(len(ours[a]) / 2, FEW):
            raise LayerlensError(
                f"`{b}` in {file} and the outputs' `{a}` seem to be one thing, but differ from row to row. Pass "
                f"--match '{a}={b}' to match by them, or --match {POSITION} if the rows are in the same order."
            )


def _refuse_shuffled_row_numbers(theirs: Columns, file: Path) -> None:
    for name, values in theirs.items():
        if _is_shuffled(values) and values.min() in (0, 1) and (np.diff(np.sort(values)) == 1).all():
            raise LayerlensError(
                f"`{name}` in {file} holds row numbers in another order, and the outputs have no ids to match them by. "
                f"Pass --match '{ROW}={name}' if they are the outputs' rows, or --match {POSITION} if the rows are in "
                "the same order already."
            )


def _is_shuffled(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" and bool((values[1:] < values[:-1]).any())


def _chosen_join(ours: Columns, theirs: Columns, labels: np.ndarray, match: str, file: Path) -> Join:
    a, _, b = match.partition("=")
    b = str(find_column(theirs, "ids", b or a, option="--match NAME", where=file))
    if a == ROW and ROW not in ours:
        if theirs[b].dtype.kind not in "iu":
            raise LayerlensError(f"`{b}` in {file} does not hold row numbers.")
        ours = {ROW: np.arange(len(theirs[b])) + min(theirs[b].min(), 1)}
    a = str(find_column(ours, "ids", a, option="--match NAME", where="the outputs"))
    join = _join(a, b, ours[a], theirs[b], labels, file)
    if not join.is_whole:
        raise _no_row(join, ours, file)
    return join


def _no_row(join: Join, ours: Columns, file: Path) -> LayerlensError:
    lacking = np.flatnonzero(join.rows < 0)
    samples = some(map(str, (ours[join.ours][lacking] if join.ours in ours else lacking)[:3]))
    if len(lacking) == len(join.rows):
        return LayerlensError(
            f"`{join.theirs}` in {file} has none of the outputs' `{join.ours}`, such as {samples}. Name the columns to "
            f"match with --match OUTPUTS=LABELS, or pass --match {POSITION} if the rows are in the same order."
        )
    return LayerlensError(
        f"{file} has no row for sample {samples} ({len(lacking):,} in all), by `{join.theirs}`. Give a sample -1 if it "
        f"has no label, or pass --match {POSITION} if the rows are in the same order."
    )
