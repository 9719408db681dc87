"""`layers`: where a model would be tapped, and what it costs to get there."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from layerlens.errors import LayerlensError
from layerlens.models.loading import load_model
from layerlens.models.tapped import TappedModel
from layerlens.training.architectures import ARCHITECTURES, CIFAR_SIZE, IMAGENET_SIZE, build_network


def list_layers(
    model: str | Path | nn.Module, *, taps: str | Sequence[str] | None = None, shape: Sequence[int] | None = None
) -> pd.DataFrame:
    """One row per tap. `shape` is one input sample's, for a model that does not state it.

    `macs` is cumulative, and includes the model's own exits if it has any. No weights are downloaded.
    """
    if model in ARCHITECTURES:
        shape = shape or (3, CIFAR_SIZE, CIFAR_SIZE)
        module = build_network(str(model), 1000 if shape[-1] == IMAGENET_SIZE else 100, shape[-1])
    else:
        loaded = load_model(model, pretrained=False)
        module, shape = loaded.module, shape or loaded.preprocessing.input_size
    if not shape or min(shape) < 1:
        raise LayerlensError("Give the shape of one input sample, as in --shape 3,32,32.")
    tapped = TappedModel(module, (torch.zeros(1, *shape),), taps)
    costs = tapped.costs(tapped.own_heads() if tapped.has_exits else [nn.Identity()] * len(tapped.taps))
    return pd.DataFrame(
        {
            "layer": range(len(tapped.taps)),
            "name": tapped.names,
            "shape": [layout.shape for layout in tapped.layouts],
            "macs": costs.at_exits(),
            "cost": costs.at_exits() / costs.plain,
        }
    )
