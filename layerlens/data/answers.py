"""The column of a table that holds each sample's answer: a class, or a number to predict."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import as_labels
from layerlens.errors import LayerlensError, some
from layerlens.tabular.columns import is_missing, labels_and_classes, whole_number
from layerlens.tabular.kept import Kept
from layerlens.tabular.layout import NUMBER
from layerlens.tabular.names import columns_for, plain


@dataclass(frozen=True)
class Answers:
    """What the user said of the answers. `label` names a column of classes, and `target` one for regression."""

    label: str | None = None
    target: str | None = None
    # Competitions publish their test table without the column.
    may_be_absent: bool = False
    # The column that holds the labels because it is the only one that could. Only the main data may imply one:
    # in a test table, it may be what remains once the labels are withheld.
    implied: str | None = None
    may_imply: bool = True
    # The other columns that the user has named. None of them is taken for the answers by a guess.
    kept: Kept = field(default_factory=Kept)
    # Whether a model or its heads will learn the answers.
    to_fit: bool = False

    @property
    def chosen(self) -> str | None:
        return self.target or self.label

    @property
    def named(self) -> list[str]:
        """Every column that the user has named."""
        return [*filter(None, [self.chosen]), *self.kept.names]

    def fitting(self, names: Sequence[str]) -> list[str]:
        """The columns among `names` that could hold the answers."""
        if self.chosen is None:
            return columns_for(names, "labels")
        if self.chosen in names:
            return [self.chosen]
        return [name for name in names if plain(name) == plain(self.chosen)]

    def column(self, names: Sequence[str], file: Path, others: Sequence[str] = ()) -> str | None:
        """`others` are tried where no column has a fitting name, and the user has named none."""
        found = self.fitting(names)
        if not found and self.chosen is None:
            found = [name for name in others if name not in self.kept]
        if len(found) > 1 or (self.chosen and not found and not self.may_be_absent):
            raise self.unclear(names, file)
        return found[0] if found else None

    def unclear(self, names: Sequence[str], file: Path) -> LayerlensError:
        cause = f": none is {self.chosen!r}" if self.chosen else ""
        return LayerlensError(
            f"Cannot tell which column of {file} holds the answers{cause}. "
            f"Name one of {some(names)} with --label, or with --target for regression."
        )

    def read(
        self, values: pd.Series, declared: Sequence[str] | None = None
    ) -> tuple[np.ndarray, tuple[str, ...] | None]:
        """The `labels` and `classes` of a Source. `declared` are the class names, where the file has them."""
        if self.target:
            return self._targets(values), None
        if any(pd.api.types.is_list_like(value) for value in values.dropna().head(1)):
            values = _from_one_hot(values)
        if declared and pd.api.types.is_numeric_dtype(values):
            return as_labels(values.to_numpy(float, na_value=np.nan), None, len(declared)), tuple(declared)
        labels, classes = labels_and_classes(values)
        fractions = [name for name in classes if whole_number(name) is None]
        if fractions and not self.label and all(map(NUMBER.fullmatch, classes)):
            raise LayerlensError(
                f"The column {values.name!r} holds numbers such as {fractions[0]}. For regression, pass "
                f"--target {values.name}. If they are the names of classes, pass --label {values.name}."
            )
        return labels, classes

    def _targets(self, values: pd.Series) -> np.ndarray:
        numbers = pd.to_numeric(values.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
        unread = values[np.isnan(numbers)].dropna()
        if np.isinf(numbers).any() or not all(is_missing(str(value)) for value in unread):
            raise LayerlensError(
                f"The target column {self.target!r} must hold finite numbers. For classes, use --label."
            )
        return numbers


def _from_one_hot(values: pd.Series) -> pd.Series:
    def label(row: np.ndarray) -> int:
        if len(row) < 2 or list(row).count(1) != 1 or list(row).count(0) != len(row) - 1:
            raise LayerlensError(f"The column {values.name!r} holds lists such as {row}. Give one class for each row.")
        return int(np.argmax(row))

    return values.map(label, na_action="ignore")


def no_answers(count: int) -> pd.Series:
    return pd.Series(np.nan, range(count))
