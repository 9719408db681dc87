"""The columns that `--keep` and `--group` name, which travel with the samples."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from layerlens.errors import LayerlensError
from layerlens.tabular.columns import distinct_texts, is_missing
from layerlens.tabular.names import find_column, plain

# Without leading zeros or many digits, which mark a code such as 00713.
QUANTITY = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class Kept:
    """The names as the user typed them."""

    keep: tuple[str, ...] = ()
    group: str | None = None

    @classmethod
    def of(cls, keep: str | Sequence[str] | None, group: str | None) -> "Kept":
        names = [name.strip() for name in keep.split(",")] if isinstance(keep, str) else keep or ()
        return cls(tuple(dict.fromkeys(filter(None, names))), group or None)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.keep, *filter(None, [self.group])]))

    def __bool__(self) -> bool:
        return bool(self.names)

    def __contains__(self, column: str) -> bool:
        return plain(column) in map(plain, self.names)

    def is_group(self, column: str) -> bool:
        return self.group is not None and plain(column) == plain(self.group)

    def among(self, columns: Iterable[str]) -> dict[str, str]:
        """The column of each name that has one."""
        columns = list(columns)
        return self._found([name for name in self.names if plain(name) in map(plain, columns)], columns, "the table")

    def required(self, columns: Iterable[str], where: object) -> dict[str, str]:
        """The column of every name."""
        return self._found(self.names, list(columns), where)

    @staticmethod
    def _found(names: list[str], columns: list[str], where: object) -> dict[str, str]:
        return {name: str(find_column(columns, "column", name, option="its exact name", where=where)) for name in names}

    def taken(self, table: pd.DataFrame, where: object) -> pd.DataFrame:
        """These columns of `table`, under the user's names."""
        return pd.DataFrame({name: table[column] for name, column in self.required(table.columns, where).items()})

    def groups(self, columns: Mapping[str, pd.Series] | pd.DataFrame) -> pd.Series | None:
        return columns[self.group] if self.group else None

    def metadata(self, columns: Mapping[str, pd.Series] | pd.DataFrame) -> dict[str, pd.Series] | None:
        return {name: as_numbers_if_all_are(columns[name]) for name in self.keep} or None

    def refusal(self, where: object) -> LayerlensError:
        return LayerlensError(
            f"--keep and --group name columns, but {where} has none. "
            f"List the samples in a table, with their `{self.names[0]}`."
        )


def as_numbers_if_all_are(column: pd.Series) -> pd.Series:
    """The cells of a text file come as text, whatever they hold."""
    if pd.api.types.infer_dtype(column) != "string":
        return column
    texts, places = distinct_texts(column)
    if not all(QUANTITY.fullmatch(text) or is_missing(text) for text in texts):
        return column
    numbers = np.array([np.nan if is_missing(text) else float(text) for text in texts])
    are_whole = all(text.removeprefix("-").isdecimal() or is_missing(text) for text in texts)
    return pd.Series(numbers[places], dtype="Int64" if are_whole else float)
