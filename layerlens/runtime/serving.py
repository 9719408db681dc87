"""What the torch runtime and an exported file have in common: how they are called, and what they return."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from layerlens.data.images import upright_rgb
from layerlens.devices import to_device
from layerlens.errors import LayerlensError, some
from layerlens.models.description import Description
from layerlens.planning.audit import Audit
from layerlens.runtime.grouping import Arrival, by_length
from layerlens.runtime.onnx_file import Card
from layerlens.tabular.names import columns_for

Batch = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


class Prediction(NamedTuple):
    """One value per sample, in input order, on the CPU. `prediction` indexes the model's `classes`."""

    prediction: Tensor
    confidence: Tensor
    layer: Tensor


class Serving(ABC):
    """Takes what the full model takes, and returns a `Prediction`. `layers` has the name of each layer."""

    description: Description | Card
    classes: tuple[str, ...]
    layers: tuple[str, ...]
    batch_size: int
    audit: Audit | None

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def stream(self, batches: Iterable[Batch]) -> Prediction: ...

    @abstractmethod
    def _by_name(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Inputs that were given by position."""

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

    def _grouped(self, batches: Iterable[Batch]) -> Iterator[Arrival]:
        """Checked, and with texts of like length together."""
        arrivals, signature = self._checked(batches), self.description.signature
        return by_length(arrivals, signature, self.batch_size) if signature.pads and self.batch_size > 1 else arrivals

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
