"""Passes batches from stage to stage. A stage runs when a full batch waits for it, or when the input ends."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerlens.analysis.inputs import UNLABELLED, BrokenLogits
from layerlens.analysis.softmax import read_softmax
from layerlens.models.cutting import Stage
from layerlens.models.exits import Exit
from layerlens.models.signature import Inputs
from layerlens.models.staged import CannotCut, StagedModel
from layerlens.runtime.cohorts import Cohort, Queue
from layerlens.runtime.deciders import Decider
from layerlens.runtime.grouping import Arrival


class Finished(NamedTuple):
    """Samples that have left together, on the CPU. `position` counts them from the start of the stream."""

    position: Tensor
    prediction: Tensor
    confidence: Tensor
    layer: Tensor


class _Seen(NamedTuple):
    prediction: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    margin: np.ndarray


@dataclass(frozen=True)
class Cascade:
    """`whiteners` are the exits' Laplace factors, for the policy that needs them. It keeps no state between runs."""

    model: StagedModel
    exits: Sequence[Exit]
    decider: Decider
    whiteners: Sequence[Tensor] | None

    def divisible_stages(self, inputs: Inputs) -> list[Stage]:
        stages = self.model.stages(inputs)
        for stage, tap in zip(stages[:-1], self.model.taps, strict=False):
            if None in stage.roles:
                raise CannotCut(
                    f"something that the layers after {tap.name} need does not have one row per sample. "
                    "Extract again with --taps that lie between whole blocks."
                )
        return stages

    def run(self, arrivals: Iterable[Arrival], batch_size: int) -> Iterator[Finished]:
        stages: list[Stage] = []
        queues: list[Queue] = []

        def advance(least: int) -> Iterator[Finished]:
            """Full batches run deepest first, so that few wait in memory; the rest earliest first, to gather more."""
            while ready := [at for at, queue in enumerate(queues) if queue.waiting >= least]:
                full = [at for at in ready if queues[at].waiting >= batch_size]
                at = full[-1] if full else ready[0]
                finished = self._step(at, stages[at], queues[at].take(batch_size), queues)
                if len(finished.position):
                    yield finished

        signature, last_sizes = self.model.signature, None
        for rows, inputs in arrivals:
            sizes = [tensor.shape[1:] for tensor in inputs]
            if sizes != last_sizes:
                fitting = self.divisible_stages(inputs)
                mixes_lengths = self.model.mixes_lengths(fitting)
                if not (mixes_lengths and fitting is stages):
                    # What waits cannot share a batch with inputs of these sizes.
                    yield from advance(1)
                    stages = fitting
                    queues = [Queue([0] * len(inputs), signature.pads if mixes_lengths else None)]
                    queues += [Queue(stage.roles, stage.pads if mixes_lengths else None) for stage in stages[:-1]]
                last_sizes = sizes
            cohort = Cohort(
                rows, signature.lengths(inputs), self.model.start(inputs), signature.real_tokens(inputs), {}
            )
            queues[0].add(cohort, np.ones(len(rows), bool))
            yield from advance(batch_size)
        yield from advance(1)

    def _step(self, at: int, stage: Stage, cohort: Cohort, queues: Sequence[Queue]) -> Finished:
        """Run one stage and its exit, and queue the samples that stay."""
        with self.model.running():
            live = stage.body(*cohort.live)
            history = self._read(at, stage.branch(*live), cohort)
        seen = _Seen(*(history[name].T for name in _Seen._fields))
        leaving = np.ones(len(cohort), bool)
        if at + 1 < len(queues):
            leaving = self.decider.leaves(seen)
            queues[at + 1].add(replace(cohort, live=live, history=history), ~leaving)
        layer = np.full(len(cohort), self.decider.layers[at])
        columns = (cohort.rows, seen.prediction[-1].astype(np.int64), seen.confidence[-1], layer)
        return Finished(*(torch.from_numpy(column[leaving]) for column in columns))

    def _read(self, at: int, tapped: Tensor, cohort: Cohort) -> dict[str, np.ndarray]:
        """The cohort's history, with this exit added."""
        history = dict(cohort.history)

        def remember(name: str, values: np.ndarray) -> np.ndarray:
            history[name] = np.concatenate([history[name], values[:, None]], axis=1) if at else values[:, None]
            return history[name].swapaxes(0, 1)

        logits = self.exits[at](tapped, cohort.keep).cpu().numpy()
        try:
            if transform := self.decider.transform:
                variance = torch.zeros(len(cohort))
                if self.whiteners:
                    variance = self.exits[at].variance(tapped, cohort.keep, self.whiteners[at]).cpu()
                logits = transform(remember("logits", logits), remember("variance", variance.numpy()))[-1]
            readings = read_softmax(logits, np.full(len(cohort), UNLABELLED))
        except BrokenLogits as error:
            raise BrokenLogits(error.row, f"input {cohort.rows[error.row % len(cohort)]}") from None
        for name in _Seen._fields:
            remember(name, getattr(readings, name))
        return history
