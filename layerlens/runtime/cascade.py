"""Passes batches from stage to stage. A stage runs when a full batch waits for it, or when the input ends."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerlens.analysis.inputs import BrokenLogits
from layerlens.analysis.seen import Seen
from layerlens.analysis.softmax import top_label
from layerlens.models.cohorts import Cohort, Queue
from layerlens.models.cutting import Stage
from layerlens.models.exits import Exit
from layerlens.models.history import ExitReadings, History, extended, with_readings
from layerlens.models.signature import Inputs
from layerlens.models.staged import CannotCut, StagedModel
from layerlens.planning.audit import Audit
from layerlens.runtime.auditing import Auditor
from layerlens.runtime.deciders import Decider
from layerlens.runtime.grouping import Arrival


class Finished(NamedTuple):
    """Samples that have left together, on the CPU. `position` counts them from the start of the stream."""

    position: Tensor
    prediction: Tensor
    confidence: Tensor
    layer: Tensor


@dataclass(frozen=True)
class Cascade:
    """`layers` are the decider's, and then the full model's if only the `audit` goes that far.

    `whiteners` are the exits' Laplace factors, for the policy that needs them. Only the audit has state between runs.
    """

    model: StagedModel
    layers: Sequence[int]
    exits: Sequence[Exit]
    decider: Decider
    whiteners: Sequence[Tensor] | None
    audit: Audit | None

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
        auditor = Auditor(self.audit, batch_size) if self.audit else None

        def step(at: int) -> Iterator[Finished]:
            finished = self._step(at, stages[at], queues[at].take(batch_size), queues, auditor)
            if len(finished.position):
                yield finished

        def advance(least: int) -> Iterator[Finished]:
            """Full batches run deepest first, so that few wait in memory; the rest earliest first, to gather more."""
            while ready := [at for at, queue in enumerate(queues) if queue.waiting >= least]:
                full = [at for at in ready if queues[at].waiting >= batch_size]
                yield from step(full[-1] if full else ready[0])
                if auditor and auditor.ends_round():
                    for at in range(1, len(queues)):
                        while queues[at].holds(auditor.overdue):
                            yield from step(at)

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

    def _step(
        self, at: int, stage: Stage, cohort: Cohort, queues: Sequence[Queue], auditor: Auditor | None
    ) -> Finished:
        """Run one stage and its exit, and queue the samples that stay."""
        with self.model.running():
            live = stage.body(*cohort.live)
            logits, history = self._read(at, stage.branch(*live), cohort)
        seen = ExitReadings.of(history)
        prediction, confidence = seen.prediction[-1].astype(np.int64), seen.confidence[-1]
        is_gated = at + 1 < len(self.decider.layers)
        leaving = self._leaves(seen, history) if is_gated else np.ones(len(cohort), bool)
        staying = ~leaving
        if auditor:
            if at == 0:
                history |= auditor.start(len(cohort))
            leaving, staying = auditor.route(history, leaving, prediction)
        if at + 1 < len(queues):
            queues[at + 1].add(replace(cohort, live=live, history=history), staying)
        elif auditor:
            full = top_label(logits) if self.decider.transform else (prediction, confidence)
            withheld = auditor.finish(history, full[0])
            prediction, confidence = np.where(withheld, full[0], prediction), np.where(withheld, full[1], confidence)
            leaving = leaving | withheld
        columns = (cohort.rows, prediction, confidence, np.full(len(cohort), self.layers[at]))
        return Finished(*(torch.from_numpy(column[leaving]) for column in columns))

    def _leaves(self, seen: ExitReadings, history: History) -> np.ndarray:
        return self.decider.leaves(Seen(seen, history["logits"].swapaxes(0, 1)) if self.decider.reads_logits else seen)

    def _read(self, at: int, tapped: Tensor, cohort: Cohort) -> tuple[np.ndarray, History]:
        """The exit's plain logits, and the cohort's history with this exit added as the decider reads it."""
        logits = self.exits[at](tapped, cohort.keep).cpu().numpy()
        history, read = cohort.history, logits
        try:
            if self.decider.transform and at < len(self.decider.layers):
                variance = torch.zeros(len(cohort))
                if self.whiteners:
                    variance = self.exits[at].variance(tapped, cohort.keep, self.whiteners[at]).cpu()
                history = extended(history, plain_logits=logits, variance=variance.numpy())
                read = self.decider.transform(history["plain_logits"].swapaxes(0, 1), history["variance"].T)[-1]
            if self.decider.reads_logits:
                history = extended(history, logits=read)
            return logits, with_readings(history, read)
        except BrokenLogits as error:
            raise BrokenLogits(error.row, f"input {cohort.rows[error.row % len(cohort)]}") from None
