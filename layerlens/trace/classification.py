"""Trace: the logits of a classifier at each layer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from layerlens.analysis.inputs import UNLABELLED, BrokenLogits
from layerlens.analysis.parallel import thread_map
from layerlens.analysis.policies import POLICIES, Calibration, Rule
from layerlens.analysis.softmax import Readings, read_softmax
from layerlens.analysis.temperature import TemperatureFit, fit_temperatures
from layerlens.errors import NotApplicable
from layerlens.trace import predictors
from layerlens.trace.attachments import Baseline, Posterior
from layerlens.trace.base import BaseTrace
from layerlens.trace.construction import logit_fields, prediction_fields
from layerlens.trace.folder.logits import Block
from layerlens.trace.folder.manifest import MANIFEST, SAMPLES, present_manifest, read_part
from layerlens.trace.folder.predictions import tidy
from layerlens.trace.outputs import Order
from layerlens.trace.persistence import stored_outputs, write_outputs
from layerlens.trace.predictors import BlockFunction, Pointwise

if TYPE_CHECKING:
    import pandas as pd

Result = TypeVar("Result")


def _arguments(of_classmethod: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in of_classmethod.items() if name != "cls"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace(BaseTrace):
    """Per-layer logits, with labels (-1 for none), ids, splits, costs and provenance.

    `raw` is False where the logits' level has been lost, as in log-probabilities.
    """

    TASK = "classification"

    labels: np.ndarray
    classes: tuple[str, ...]
    blocks: tuple[Block, ...]
    raw: bool = True
    baseline: Baseline | None = None
    posterior: Callable[[], Posterior] | None = None
    thumbnails: Callable[[], dict[str, bytes]] | None = None
    # A way to the readings of a split that is cheaper than a pass over its logits.
    known_readings: Callable[[str], Readings] | None = None
    # The transform that made this trace, and the same in a form that a running model can apply.
    transform: BlockFunction | None = None
    pointwise: Pointwise | None = None

    @classmethod
    def from_logits(
        cls,
        logits: Any,
        labels: Any = None,
        split: Any = None,
        cost: Any = None,
        *,
        layers: Any = None,
        classes: Any = None,
        ids: Any = None,
        probabilities: bool = False,
        raw: bool = True,
        order: Order | None = None,
        seed: int = 0,
    ) -> "Trace":
        """A trace from NumPy arrays or torch tensors. The logits are not copied, so leave them unchanged.

        `logits` has shape (layers, samples, classes); samples first is recognised by the labels' length.
        `split` is `cal` or `test` per sample, by default a seeded half each. `cost` is cumulative, per layer.
        `probabilities=True` declares probabilities, and `raw=False` log-probabilities, which are also recognised.
        """
        trace = cls(**logit_fields(**_arguments(locals())))
        for name in np.unique(trace.split):
            trace.readings(str(name))  # Broken logits are refused now, not in the middle of an analysis.
        return trace

    @classmethod
    def from_predictions(
        cls,
        prediction: Any,
        confidence: Any,
        labels: Any = None,
        split: Any = None,
        cost: Any = None,
        *,
        layers: Any = None,
        classes: Any = None,
        ids: Any = None,
        order: Order | None = None,
        seed: int = 0,
    ) -> "Trace":
        """A trace with no logits, from arrays of shape (layers, samples). What needs logits is left out of it."""
        return cls(**prediction_fields(**_arguments(locals())))

    def __repr__(self) -> str:
        return self._describe(f"{len(self.classes):,} classes")

    @property
    def has_answer(self) -> np.ndarray:
        return self.labels != UNLABELLED

    def map_blocks(
        self,
        function: Callable[[Block, np.ndarray], Result],
        among: str | list[Block] | None = None,
        threads: int | None = None,
    ) -> Iterator[Result]:
        """Apply `function` to the blocks of a split, or those listed, and their logits: on all cores, in order."""

        def apply(block: Block) -> Result:
            try:
                return function(block, block.read())
            except BrokenLogits as error:
                layer, sample = divmod(error.row, len(block.rows))
                where = f"sample {self.ids[block.rows[sample]]} at layer {self.layers[layer]}"
                raise BrokenLogits(error.row, where) from None

        self.require_logits()
        listed = among if isinstance(among, list) else [b for b in self.blocks if among in (None, b.split)]
        return thread_map(apply, listed, threads)

    def logits(self, split: str | None = None) -> np.ndarray:
        """All the logits in memory, of shape (layers, samples, classes)."""
        return self.assemble(lambda logits, _: logits, split, np.float32)

    def assemble(self, function: BlockFunction, split: str | None, dtype: type) -> np.ndarray:
        """`function(logits, rows)` of each block, which keeps the logits' shape, as one array."""
        rows = self.rows(split)
        result: np.ndarray = np.empty((len(self.layers), len(rows), len(self.classes)), dtype)
        for block, part in self.map_blocks(lambda block, z: (block, function(z, block.rows)), split):
            result[:, np.searchsorted(rows, block.rows)] = part
        return result

    def readings(self, split: str | None = None, *, labelled: bool = False) -> Readings:
        """Prediction, confidence and the other readings, each of shape (layers, samples)."""
        if split is None:
            readings = Readings.empty(len(self.layers), len(self))
            for name in ("cal", "test"):
                readings.assign(np.s_[:, self.rows(name)], self.readings(name))
        else:
            readings = self.cached(("readings", split), partial(self.known_readings or self._read_logits, split))
        known = self.has_answer[self.rows(split)]
        return readings.take(np.flatnonzero(known)) if labelled and not known.all() else readings

    def _read_logits(self, split: str) -> Readings:
        return self._read_all([lambda logits, _: logits], split)[0]

    def read_together(self, transformed: Sequence["Trace"], split: str) -> None:
        """Compute the readings of several transforms of this trace in one pass over its logits."""
        unread = [trace for trace in transformed if ("readings", split) not in trace._cache]
        functions = [trace.transform for trace in unread if trace.transform]
        for trace, readings in zip(unread, self._read_all(functions, split) if unread else (), strict=True):
            trace._cache["readings", split] = readings

    def _read_all(self, functions: Sequence[BlockFunction], split: str) -> list[Readings]:
        rows = self.rows(split)
        results = [Readings.empty(len(self.layers), len(rows)) for _ in functions]

        def read(block: Block, logits: np.ndarray) -> None:
            start = np.searchsorted(rows, block.rows[0])
            for function, result in zip(functions, results, strict=True):
                part = read_softmax(function(logits, block.rows), self.labels[block.rows])
                result.assign(np.s_[:, start : start + len(block.rows)], part)

        list(self.map_blocks(read, split))
        return results

    def predictions(self) -> "pd.DataFrame":
        """One row per sample and layer, as in RUN/predictions."""
        return tidy(self._key_columns(), self.readings()._asdict()).to_pandas()

    def temperatures(self) -> list[TemperatureFit]:
        """One per layer, fitted on `cal`."""
        self.require_logits()
        rows = self.required_rows("cal", labelled=True)

        def read(block: Block) -> tuple[np.ndarray, np.ndarray]:
            return block.read(), self.labels[block.rows]

        reads = [partial(read, block) for block in self.blocks if block.split == "cal"]
        return self.cached("temperatures", lambda: fit_temperatures(reads, len(self.layers), len(rows)))

    def rules(self, policy: str) -> list[Rule]:
        """A policy's rules, fitted on `cal`."""
        cal = Calibration(self.readings("cal", labelled=True), len(self.classes))
        return self.cached(("rules", policy), lambda: POLICIES[policy].fit(cal))

    scaled = predictors.scaled
    product = predictors.product
    fell_back = predictors.fell_back
    caching = predictors.caching
    ensemble = predictors.ensemble
    laplace = predictors.laplace

    def require_logits(self) -> None:
        if not self.blocks:
            raise NotApplicable("it needs logits, and this trace has only predictions and confidences")

    def require_raw(self, method: str) -> None:
        self.require_logits()
        if not self.raw:
            raise NotApplicable(f"{method} needs raw logits, and this trace holds probabilities or their logs")

    def corrupted(self) -> dict[str, "Trace"]:
        """The traces of corrupted `test` images through this run's heads, by corruption."""
        runs = sorted(found.parent for found in self.path.glob(f"corrupted/*/{MANIFEST}")) if self.path else []
        traces = {run.name: self.cached(run, partial(Trace.open, run, present_manifest(run))) for run in runs}
        return {name: trace for name, trace in traces.items() if trace.provenance["clean_trace"] == self.id}

    def _key_columns(self) -> pa.Table:
        return super()._samples().append_column("label", pa.array(self.labels))

    def _samples(self) -> pa.Table:
        table = self._key_columns()
        for name, values in vars(self.baseline).items() if self.baseline else ():
            table = table.append_column(f"baseline_{name}", pa.array(values))
        return table

    def _write_outputs(self, folder: Path) -> tuple[dict[str, Any], str]:
        is_read = self.known_readings is not None or ("readings", "test") in self._cache
        return write_outputs(self, self._key_columns(), self.readings() if is_read else None, folder)

    @classmethod
    def open(cls, run: Path, manifest: dict[str, Any]) -> Self:
        samples = read_part(run, manifest, SAMPLES)
        fields = cls._stored_fields(run, manifest, samples)
        return cls(**fields, **stored_outputs(run, manifest, samples, fields["split"]))
