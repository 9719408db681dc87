"""The samples that an export needs: training samples to quantise on, and the run's `cal` samples to certify on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.parallel import spans
from layerlens.data.loaders import Batch, Loader, as_batch
from layerlens.data.source import Source
from layerlens.data.splits import RESERVE, limited
from layerlens.engine import Feed
from layerlens.errors import LayerlensError
from layerlens.models.signature import Inputs, positional_names
from layerlens.runtime.inputs import open_sources, read_inputs
from layerlens.runtime.onnx_model import as_feed
from layerlens.runtime.parts import Parts
from layerlens.trace import Trace

# A batch, and its samples' places among the `cal` samples.
Placed = tuple[np.ndarray, Feed]


class Samples(ABC):
    def __init__(self, parts: Parts, trace: Trace) -> None:
        self.parts, self.signature = parts, parts.description.signature
        self.traced, self.cal_ids = trace.ids, trace.ids[trace.rows("cal")]

    @classmethod
    def of(
        cls, parts: Parts, trace: Trace, data: Any, test: Any, label: str | None, text: str | Sequence[str]
    ) -> "Samples":
        if isinstance(data, str | Path):
            return _FromFiles(parts, trace, *open_sources(parts.description, data, test, label, text))
        return _FromLoaders(parts, trace, Loader.of(data), None if test is None else Loader.of(test))

    def training(self, count: int, batch_size: int) -> list[Feed]:
        """Up to `count` samples that are in neither `cal` nor `test`."""
        if not (feeds := list(self._training(count, batch_size))):
            raise LayerlensError("int8 is fitted on training samples, and the data has none. Give the run's own data.")
        return feeds

    @abstractmethod
    def _training(self, count: int, batch_size: int) -> Iterator[Feed]: ...

    @abstractmethod
    def cal(self, places: np.ndarray, batch_size: int) -> Iterator[Placed]:
        """In any order."""

    def _require_found(self, is_found: np.ndarray, places: np.ndarray) -> None:
        if not is_found.all():
            raise LayerlensError(
                f"The data lacks {(~is_found).sum():,} of the run's `cal` samples, such as "
                f"{self.cal_ids[places[~is_found][0]]}. Give the data that the run was made from, with the same --test."
            )


class _FromFiles(Samples):
    def __init__(self, parts: Parts, trace: Trace, main: Source, held_out: Source | None) -> None:
        super().__init__(parts, trace)
        self.main, self.held_out, self.lengths = main, held_out, trace.lengths_in("cal")
        self.skipped = trace.provenance.get("skipped", [])
        # A network from `train` may have kept some of its training data back for `cal`.
        self.sources = [held_out or main, replace(main, ids=RESERVE + main.ids.astype(object))]
        self.positions = np.array([pd.Index(source.ids).get_indexer(self.cal_ids) for source in self.sources])
        self._require_found(self.positions.max(axis=0) >= 0, np.arange(len(self.cal_ids)))

    def _training(self, count: int, batch_size: int) -> Iterator[Feed]:
        ids = self.main.ids if self.held_out is None else self.sources[1].ids
        is_usable = ~pd.Index(ids).isin(self.traced) & ~pd.Index(self.main.ids).isin(self.skipped)
        return self._feeds(limited(self.main.subset(is_usable), count, seed=0), batch_size)

    def cal(self, places: np.ndarray, batch_size: int) -> Iterator[Placed]:
        for source, positions in zip(self.sources, self.positions[:, places], strict=True):
            # Texts of like length share a batch. Files are read in their own order.
            order = np.argsort(positions if self.lengths is None else self.lengths[places], kind="stable")
            order = order[positions[order] >= 0]
            feeds = self._feeds(source.subset(positions[order]), batch_size)
            yield from zip((places[order[rows]] for rows in spans(len(order), batch_size)), feeds, strict=True)

    def _feeds(self, source: Source, batch_size: int) -> Iterator[Feed]:
        batches = read_inputs(self.parts.description, source, batch_size) if len(source) else ()
        return (as_feed(self.signature, batch.inputs) for batch in batches)


class _FromLoaders(Samples):
    def __init__(self, parts: Parts, trace: Trace, main: Loader, held_out: Loader | None) -> None:
        super().__init__(parts, trace)
        self.main, self.held_out = main, held_out

    def _training(self, count: int, batch_size: int) -> Iterator[Feed]:
        for ids, batch in _with_ids(self.main):
            rows = np.flatnonzero(~np.isin(ids, self.traced if self.held_out is None else ()))[:count]
            yield from (self._feed(batch, ids, rows[span]) for span in spans(len(rows), batch_size))
            if not (count := count - len(rows)):
                return

    def cal(self, places: np.ndarray, batch_size: int) -> Iterator[Placed]:
        wanted, is_found = pd.Index(self.cal_ids[places]), np.zeros(len(places), bool)
        for ids, batch in _with_ids(self.held_out or self.main):
            found = wanted.get_indexer(ids)
            rows = np.flatnonzero(found >= 0)
            is_found[found[rows]] = True
            for span in spans(len(rows), batch_size):
                yield places[found[rows[span]]], self._feed(batch, ids, rows[span])
        self._require_found(is_found, places)

    def _feed(self, batch: Batch, ids: np.ndarray, rows: np.ndarray) -> Feed:
        names = batch.keywords or positional_names(self.parts.entry.model, len(batch.inputs))
        inputs: Inputs = tuple(tensor.cpu()[rows] for tensor in batch.inputs)
        return as_feed(self.signature, self.signature.arrange(dict(zip(names, inputs, strict=True)), ids[rows]))


def _with_ids(loader: Loader) -> Iterator[tuple[np.ndarray, Batch]]:
    seen = 0
    for batch in map(as_batch, loader.batches):
        yield loader.ids(seen, len(batch.answers)), batch
        seen += len(batch.answers)
