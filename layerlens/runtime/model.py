"""The torch module that users call."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from layerlens.data.images import upright_rgb
from layerlens.devices import choose_batch_size, choose_dtype, to_device
from layerlens.errors import LayerlensError, some
from layerlens.heads.files import load_whiteners
from layerlens.models.exits import Exit
from layerlens.models.signature import positional_names
from layerlens.models.staged import StagedModel
from layerlens.planning.audit import Audit
from layerlens.runtime.cascade import Cascade, Finished
from layerlens.runtime.deciders import Decider
from layerlens.runtime.grouping import Arrival, by_length
from layerlens.runtime.parts import Parts
from layerlens.tabular.names import columns_for

Batch = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


class Prediction(NamedTuple):
    """One value per sample, in input order, on the CPU. `prediction` indexes the model's `classes`."""

    prediction: Tensor
    confidence: Tensor
    layer: Tensor


class EarlyExitModel(nn.Module):
    """Takes what the plain model takes, and returns a `Prediction`. `layers` has the name of each layer.

    `audit` has the counts and the evidence so far, and says whether the full model has taken over. It may be None.
    """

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

    def preprocess(self, samples: Any) -> Tensor | dict[str, Tensor]:
        """A batch, made as those of the trace were.

        Parameters
        ----------
        samples : one PIL image or several; or one text, several, or several pairs of texts.
        """
        samples = [samples] if isinstance(samples, Image.Image | str) else samples
        if tokenizing := self.description.tokenizing:
            texts = [[sample] if isinstance(sample, str) else sample for sample in samples]
            if any(len(sample) != len(self.description.columns or ()) for sample in texts):
                raise LayerlensError(
                    f"Each sample must have one text for each of {some(self.description.columns or ())}."
                )
            return tokenizing(texts)
        if preprocessing := self.description.preprocessing:
            pixels = np.stack([preprocessing.pixels(upright_rgb(image)) for image in samples])
            return preprocessing.normalise(torch.from_numpy(pixels))
        raise LayerlensError("This run was not made from images or text, so preprocess the inputs as you did for it.")

    def forward(self, *inputs: Any, **named: Tensor) -> Prediction:
        """One batch: by position, by name, or as one mapping such as a tokenizer returns."""
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return self.stream([{**inputs[0], **named}])
        return self.stream([self._by_name(inputs) | named])

    def stream(self, batches: Iterable[Batch]) -> Prediction:
        """Run many batches, whose survivors share the later stages. Texts of like length are run together.

        Parameters
        ----------
        batches : each a tensor, a sequence of the model's inputs, or a mapping from their names.
        """
        arrivals, signature = self._checked(batches), self.description.signature
        if signature.pads and self.batch_size > 1:
            arrivals = by_length(arrivals, signature, self.batch_size)
        nothing = torch.empty(0, dtype=torch.int64)
        parts = [Finished(nothing, nothing, nothing.double(), nothing), *self._run(arrivals)]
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

    def _checked(self, batches: Iterable[Batch]) -> Iterator[Arrival]:
        """Copies, since samples can wait for a stage while their owner fills the same buffer again."""
        signature, seen = self.description.signature, 0
        for batch in batches:
            named = (
                batch
                if isinstance(batch, Mapping)
                else self._by_name(batch if isinstance(batch, list | tuple) else [batch])
            )
            unused = set(columns_for(named, "labels")) | {name for name in named if not isinstance(named[name], Tensor)}
            named = {name: value for name, value in named.items() if name in signature.names or name not in unused}
            count = len(named.get(signature.names[0], ()))
            inputs = signature.arrange(named, range(seen, seen + count))
            if count:
                yield np.arange(seen, seen + count), tuple(to_device(tensor, self.device) for tensor in inputs)
            seen += count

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
