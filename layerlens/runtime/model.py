"""The torch module that users call."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from layerlens.data.images import Preprocessing, upright_rgb
from layerlens.data.loaders import Batch, TokenMask, find_token_mask
from layerlens.devices import choose_batch_size, choose_dtype, to_device
from layerlens.errors import LayerlensError
from layerlens.models.backbone import Backbone
from layerlens.models.entry import Inputs
from layerlens.models.exits import Exit
from layerlens.models.tapped import TappedModel
from layerlens.runtime.cascade import Cascade
from layerlens.runtime.deciders import Decider
from layerlens.trace import Trace


class Prediction(NamedTuple):
    """One value per sample, in input order, on the CPU. `prediction` indexes the model's `classes`."""

    prediction: Tensor
    confidence: Tensor
    layer: Tensor


def refuse_uncut(reason: str | None) -> None:
    if reason:
        raise LayerlensError(f"The model cannot be cut at its taps, so it cannot exit early. Tracing it gave: {reason}")


class EarlyExitModel(nn.Module):
    """Takes what the plain model takes, and returns a `Prediction`. It is prepared at its first call."""

    def __init__(
        self,
        network: nn.Module,
        heads: Sequence[nn.Module],
        trace: Trace,
        decider: Decider,
        whiteners: Sequence[Tensor] | None = None,
        token_mask: TokenMask | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.network, self.heads = network, nn.ModuleList(heads)
        self.trace, self.decider, self.classes = trace, decider, trace.classes
        self.whiteners, self.token_mask, self.batch_size = whiteners, token_mask, batch_size
        self.preprocessing = Preprocessing.from_config(trace.provenance["preprocessing"] or {})
        self._cascades: dict[Any, Cascade] = {}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def preprocess(self, images: Iterable[Image.Image]) -> Tensor:
        """A batch, resized and normalised as it was for the trace."""
        pixels = np.stack([self.preprocessing.pixels(upright_rgb(image)) for image in images])
        return self.preprocessing.normalise(torch.from_numpy(pixels))

    def forward(self, *inputs: Tensor, **named: Tensor) -> Prediction:
        if inputs and named:
            raise LayerlensError("Pass the inputs all by position or all by name.")
        return self.stream([named or inputs])

    def stream(self, batches: Iterable[Tensor | Sequence[Tensor] | dict[str, Tensor]]) -> Prediction:
        """Run many batches of inputs. Survivors of different batches share the later stages."""
        results, remaining = np.empty((3, 0)), (batch for batch in map(self._as_batch, batches) if len(batch.inputs[0]))
        if (first := next(remaining, None)) is not None:
            if (key := (self.device, first.keywords)) not in self._cascades:
                self._cascades = {key: self._prepare(first)}
            results = self._cascades[key].run(
                (batch.inputs for batch in chain([first], remaining)), self.batch_size or 1
            )
        prediction, confidence, layer = torch.from_numpy(results)
        return Prediction(prediction.long(), confidence, layer.long())

    def _as_batch(self, batch: Any) -> Batch:
        keywords = tuple(sorted(batch)) if isinstance(batch, dict) else None
        tensors = [batch[name] for name in keywords] if keywords else [batch] if isinstance(batch, Tensor) else batch
        inputs: Inputs = tuple(to_device(x.float() if x.is_floating_point() else x, self.device) for x in tensors)
        return Batch(inputs, keywords, np.empty(0))

    def _prepare(self, first: Batch) -> Cascade:
        recorded, layers = self.trace.provenance, self.decider.layers
        tapped = TappedModel(self.network, first.inputs, recorded["taps"], first.keywords)
        places = [layer if tapped.has_exits else tapped.names.index(self.trace.layers[layer]) for layer in layers]
        taps = [tapped.taps[place] for place in places]
        backbone = Backbone(tapped.entry, taps, tapped.example, choose_dtype(recorded["precision"]))
        refuse_uncut(backbone.why_whole)
        self.batch_size = choose_batch_size(self.batch_size, self.device, tapped.activation_bytes)
        exits = [Exit(tapped.layouts[place], self.heads[layer]) for place, layer in zip(places, layers, strict=True)]
        whiteners = self.whiteners and [self.whiteners[layer].to(self.device) for layer in layers]
        token_mask = self.token_mask or find_token_mask(self.network, first)
        return Cascade(backbone, exits, self.decider, token_mask, whiteners, tapped.example)
