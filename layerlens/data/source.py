"""A source: labelled samples that can be read in order, wherever they are kept."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import UNLABELLED
from layerlens.analysis.parallel import thread_map
from layerlens.files.access import reading
from layerlens.trace.arrays import as_texts
from layerlens.trace.groups import as_groups

# An image file, an encoded image or text, or a row of numeric features.
Record = Path | bytes | np.ndarray

HASHED_TOGETHER = 64


@dataclass
class Source:
    """`labels` index `classes`, with -1 for unlabelled. With `classes` None they are regression targets."""

    name: str
    kind: Literal["images", "features", "text", "tensors"]
    ids: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...] | None
    read_rows: Callable[[np.ndarray], Iterator[Record]]
    rows: np.ndarray
    # The names of a table's feature or text columns, in the order that the model takes them.
    columns: list[str] | None = None
    known_fingerprints: np.ndarray | None = None
    # The columns that --keep and --group name, indexed by sample id, and which of them holds the groups.
    kept: pd.DataFrame | None = None
    group: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labelled(self) -> np.ndarray:
        return ~np.isnan(self.labels) if self.classes is None else self.labels != UNLABELLED

    @property
    def groups(self) -> np.ndarray | None:
        """As text, so that they compare across files of any format."""
        if self.kept is None or self.group is None:
            return None
        groups = as_groups(self.kept[self.group].loc[self.ids], self.ids)
        return as_texts(groups)

    def keeping(self, columns: pd.DataFrame, group: str | None) -> "Source":
        """`columns` has a row for each sample, or no column."""
        return replace(self, kept=columns.set_axis(pd.Index(self.ids)), group=group) if len(columns.columns) else self

    def subset(self, index: np.ndarray | slice) -> "Source":
        """The samples that a mask, a slice or ascending positions pick."""
        picked = replace(self, ids=self.ids[index], labels=self.labels[index], rows=self.rows[index])
        return picked if self.known_fingerprints is None else picked.with_fingerprints(self.fingerprints[index])

    def records(self) -> Iterator[Record]:
        return self.read_rows(self.rows)

    def with_fingerprints(self, fingerprints: np.ndarray) -> "Source":
        return replace(self, known_fingerprints=fingerprints)

    @property
    def fingerprints(self) -> np.ndarray:
        """An int64 per sample, from its content alone."""
        if self.known_fingerprints is None:
            self.known_fingerprints = self._hashed([""] * len(self))
        return self.known_fingerprints

    def named_fingerprints(self) -> np.ndarray:
        """As version 1 checkpoints hold them: from a sample's file name or row number, and its content."""
        if self.kind == "tensors":
            return self.fingerprints
        return self._hashed([name.rpartition("/")[2].rpartition("#")[2] for name in self.ids])

    def _hashed(self, names: list[str]) -> np.ndarray:
        def of_group(group: list[tuple[str, Record]]) -> list[int]:
            return [fingerprint(name.encode(), _content(record)) for name, record in group]

        samples = zip(names, self.records(), strict=True)
        groups = iter(lambda: list(islice(samples, HASHED_TOGETHER)), [])
        return np.fromiter(chain.from_iterable(thread_map(of_group, groups)), np.int64)


def _content(record: Record) -> bytes:
    if not isinstance(record, Path):
        return bytes(record)
    with reading(record):
        return record.read_bytes()


def fingerprint(*parts: Any) -> int:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], signed=True)


def class_order(names: set[str]) -> tuple[str, ...]:
    """Names in text order, or in numeric order if all are numbers."""
    return tuple(sorted(sorted(names), key=int) if all(map(str.isdecimal, names)) else sorted(names))
