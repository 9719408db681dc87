"""A classifier's logits, read block by block so that they need not fit in memory, and what is read from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from layerlens.analysis.inputs import UNLABELLED, BrokenLogits
from layerlens.analysis.parallel import TILE_VALUES, spans, thread_map
from layerlens.analysis.policies import POLICIES, Calibration, Rule
from layerlens.analysis.softmax import Readings, read_softmax
from layerlens.analysis.temperature import TemperatureFit, fit_temperatures
from layerlens.errors import NotApplicable
from layerlens.trace.attachments import Baseline, Posterior
from layerlens.trace.base import BaseTrace
from layerlens.trace.folder.logits import BLOCK_VALUES, Block

Result = TypeVar("Result")

# Takes the logits of a block and its rows in the trace.
BlockFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Takes the logits of the first few layers, and their Laplace variances.
Pointwise = Callable[[np.ndarray, Any], np.ndarray]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BlockwiseTrace(BaseTrace):
    """The fields of a Trace, and the methods that read them."""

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

    def wide_blocks(self, split: str) -> list[Block]:
        """A split's blocks, joined where many layers or few classes leave too little in one layer to work on."""
        blocks = [block for block in self.blocks if block.split == split]
        samples = min(TILE_VALUES // 2, BLOCK_VALUES // len(self.layers)) // len(self.classes)
        widest = max((len(block.rows) for block in blocks), default=1)
        return [_joined(blocks[span]) for span in spans(len(blocks), samples // widest)]

    def logits(self, split: str | None = None) -> np.ndarray:
        """All the logits in memory, of shape (layers, samples, classes).

        Parameters
        ----------
        split : str, optional
            `cal` or `test`. By default, both.
        """
        return self.assemble(lambda logits, _: logits, split, np.float32)

    def assemble(self, function: BlockFunction, split: str | None, dtype: type) -> np.ndarray:
        """`function(logits, rows)` of each block, which keeps the logits' shape, as one array."""
        rows = self.rows(split)
        result: np.ndarray = np.empty((len(self.layers), len(rows), len(self.classes)), dtype)
        for block, part in self.map_blocks(lambda block, z: (block, function(z, block.rows)), split):
            result[:, np.searchsorted(rows, block.rows)] = part
        return result

    def readings(self, split: str | None = None, *, labelled: bool = False) -> Readings:
        """Prediction, confidence and the other readings, each of shape (layers, samples).

        Parameters
        ----------
        split : str, optional
            `cal` or `test`. By default, both.
        labelled : bool
            Leave out the samples that have no label.
        """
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

    def read_together(self, transformed: Sequence[Self], split: str) -> None:
        """Compute the readings of several transforms of this trace in one pass over its logits."""
        unread = [trace for trace in transformed if trace.transform and ("readings", split) not in trace._cache]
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

        def fit() -> list[Rule]:
            known = self.has_answer[self.rows("cal")]
            readings, kept = self.readings("cal", labelled=known.any()), known | ~known.any()
            return POLICIES[policy].fit(Calibration(readings, len(self.classes), lambda: self.logits("cal")[:, kept]))

        # Keyed by the definition and not by its name, so that a policy that is defined again is fitted again.
        return self.cached(("rules", POLICIES[policy]), fit)

    def require_logits(self) -> None:
        if not self.blocks:
            raise NotApplicable("it needs logits, and this trace has only predictions and confidences")

    def require_raw(self, method: str) -> None:
        self.require_logits()
        if not self.raw:
            raise NotApplicable(f"{method} needs raw logits, and this trace holds probabilities or their logs")


def _joined(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    rows = np.concatenate([block.rows for block in blocks])
    return Block(blocks[0].split, rows, lambda: np.concatenate([block.read() for block in blocks], axis=1))
