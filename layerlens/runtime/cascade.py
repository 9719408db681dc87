"""Passes batches from stage to stage. A stage runs when a full batch waits for it, or when the input ends."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from layerlens.analysis.inputs import UNLABELLED, BrokenLogits
from layerlens.analysis.softmax import Readings, read_softmax
from layerlens.data.loaders import TokenMask, real_tokens
from layerlens.models.backbone import Backbone
from layerlens.models.entry import Inputs
from layerlens.models.exits import Exit
from layerlens.runtime.cohorts import Cohort, Queue, Role, find_roles
from layerlens.runtime.deciders import Decider

# The readings that do not need a label.
UNLABELLED_READINGS = 4


class Cascade:
    """`whiteners` are the exits' Laplace factors, for the policy that needs them."""

    def __init__(
        self,
        backbone: Backbone,
        exits: Sequence[Exit],
        decider: Decider,
        token_mask: TokenMask | None,
        whiteners: Sequence[Tensor] | None,
        example: Inputs,
    ) -> None:
        self.backbone, self.exits, self.decider = backbone, exits, decider
        self.token_mask, self.whiteners = token_mask, whiteners
        with backbone.running():
            two, three = (self._start(tuple(tensor[:count].clone() for tensor in example)) for count in (2, 3))
            self.roles: list[list[Role]] = [find_roles(two, three, "its input")]
            for stage, tap in zip(backbone.stages[:-1], backbone.taps, strict=False):
                two, three = ([*stage.body(*live[:-1]), live[-1]] for live in (two, three))
                self.roles.append(find_roles(two, three, tap.name))

    def _start(self, inputs: Inputs) -> list[Tensor | None]:
        """The padding mask travels as the last live value."""
        return [*self.backbone.start(inputs), real_tokens(self.token_mask, inputs)]

    def run(self, batches: Iterable[Inputs], batch_size: int) -> np.ndarray:
        """Each sample's prediction, confidence and layer, in input order, of shape (3, samples)."""
        queues, finished = [Queue(roles) for roles in self.roles], [np.empty((4, 0))]

        def advance(least: int) -> None:
            """Full batches run deepest first, so that few wait in memory; the rest earliest first, to gather more."""
            while ready := [at for at, queue in enumerate(queues) if queue.waiting >= least]:
                full = [at for at in ready if queues[at].waiting >= batch_size]
                position = full[-1] if full else ready[0]
                finished.append(self._step(position, queues[position].take(batch_size), queues))

        count, shapes = 0, None
        with self.backbone.running():
            for inputs in batches:
                if shapes != (shapes := [tensor.shape[1:] for tensor in inputs]):
                    advance(1)  # Sequences of another length cannot share a batch.
                rows = count + np.arange(len(inputs[0]))
                queues[0].add(Cohort(self._start(inputs), {"row": rows}), np.ones(len(rows), bool))
                count += len(rows)
                advance(batch_size)
            advance(1)
        results = np.concatenate(finished, axis=1)
        return results[1:, results[0].argsort()]

    def _step(self, position: int, cohort: Cohort, queues: Sequence[Queue]) -> np.ndarray:
        """Run one stage and its exit. Returns the row, prediction, confidence and layer of those that leave."""
        stage, keep = self.backbone.stages[position], cohort.live[-1]
        live = stage.body(*cohort.live[:-1])
        notes = self._read(position, stage.branch(*live), keep, dict(cohort.notes))
        seen = notes["readings"].transpose(2, 1, 0)
        leaving = np.ones(len(cohort), bool)
        if position + 1 < len(queues):
            # A deployable rule never reads the columns that need a label.
            leaving = self.decider.leaves(Readings(*seen, *[seen[0]] * (len(Readings._fields) - len(seen))))
            queues[position + 1].add(Cohort([*live, keep], notes), ~leaving)
        layer = np.full(len(cohort), self.decider.layers[position])
        return np.array([notes["row"], seen[0, -1], seen[1, -1], layer])[:, leaving]

    def _read(
        self, position: int, tapped: Tensor, keep: Tensor | None, notes: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        def remember(name: str, values: np.ndarray) -> np.ndarray:
            notes[name] = np.concatenate([notes[name], values[:, None]], axis=1) if position else values[:, None]
            return notes[name].swapaxes(0, 1)

        exit_ = self.exits[position]
        logits = exit_(tapped, keep).cpu().numpy()
        try:
            if transform := self.decider.transform:
                variance = (
                    exit_.variance(tapped, keep, self.whiteners[position])
                    if self.whiteners
                    else torch.zeros(len(logits))
                )
                logits = transform(remember("logits", logits), remember("variance", variance.cpu().numpy()))[-1]
            readings = read_softmax(logits, np.full(len(logits), UNLABELLED))
        except BrokenLogits as error:
            raise BrokenLogits(error.row, f"input {notes['row'][error.row % len(logits)]}") from None
        remember("readings", np.array(readings[:UNLABELLED_READINGS]).T)
        return notes
