"""The torch module that users call."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerlens.devices import choose_batch_size, choose_dtype
from layerlens.heads.files import load_whiteners
from layerlens.models.description import Description
from layerlens.models.exits import Exit
from layerlens.models.signature import positional_names
from layerlens.models.staged import StagedModel
from layerlens.planning.audit import Audit
from layerlens.runtime.cascade import Cascade, Finished
from layerlens.runtime.deciders import Decider
from layerlens.runtime.grouping import Arrival
from layerlens.runtime.parts import Parts
from layerlens.runtime.serving import Batch, Prediction, Serving


class EarlyExitModel(Serving, nn.Module):
    """Takes what the full model takes, and returns a `Prediction`. `layers` has the name of each layer.

    `audit` has the counts and the evidence so far, and says whether the full model has taken over. It may be None.
    """

    description: Description
    place: Tensor

    def __init__(
        self,
        parts: Parts,
        decider: Decider,
        device: torch.device,
        batch_size: int | None = None,
        audit: Audit | None = None,
    ) -> None:
        super().__init__()
        self.parts, self.decider, self.description, self.audit = parts, decider, parts.description, audit
        self.classes, self.layers = self.description.classes, tuple(site.name for site in self.description.sites)
        self.batch_size = choose_batch_size(batch_size, device, self.description.activation_bytes)
        # `to` moves this, and the stages follow at the next call.
        self.place = nn.Parameter(torch.zeros(1, device=device), requires_grad=False)
        self._moving = threading.Lock()
        self._cascade = self._prepared()

    def __reduce__(self) -> tuple[Any, ...]:
        return EarlyExitModel, (self.parts, self.decider, self.device, self.batch_size, self.audit)

    @property
    def device(self) -> torch.device:
        return self.place.device

    def stream(self, batches: Iterable[Batch]) -> Prediction:
        """Run many batches, whose survivors share the later stages. Texts of like length are run together.

        Parameters
        ----------
        batches : each a tensor, a sequence of the model's inputs, or a mapping from their names.
        """
        nothing = torch.empty(0, dtype=torch.int64)
        parts = [Finished(nothing, nothing, nothing.double(), nothing), *self._run(self._grouped(batches))]
        position, *columns = map(torch.cat, zip(*parts, strict=True))
        return Prediction(*(column[position.argsort()] for column in columns))

    def as_finished(self, batches: Iterable[Batch]) -> Iterator[Finished]:
        """As `stream`, but it hands out samples as they leave, so that a stream may be endless."""
        return self._run(self._checked(batches))

    def _run(self, arrivals: Iterable[Arrival]) -> Iterator[Finished]:
        with self._moving:
            if self._cascade.model.device != self.device:
                self._cascade = self._prepared()
        return self._cascade.run(arrivals, self.batch_size)

    def _by_name(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(positional_names(self.parts.entry.model, len(inputs)), inputs, strict=True))

    @torch.inference_mode(False)
    def _prepared(self) -> Cascade:
        parts, description, layers = self.parts, self.description, self.decider.layers
        if self.audit:
            layers = tuple(sorted({*layers, len(description.sites) - 1}))
        taps = [description.sites[layer].tap for layer in layers]
        staged = StagedModel(parts.entry, taps, parts.example, choose_dtype(description.precision), self.device)
        exits = [Exit(description.sites[layer], parts.heads[layer], self.device) for layer in layers]
        whiteners = None
        if self.decider.name == "laplace":
            whiteners = [whitener.to(self.device) for whitener in load_whiteners(parts.run, description.probe)]
        cascade = Cascade(staged, layers, exits, self.decider, whiteners, self.audit)
        cascade.divisible_stages(parts.example)
        return cascade
