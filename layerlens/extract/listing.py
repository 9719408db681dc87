"""`layers`: where a model would be tapped, and what it costs to get there."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from layerlens.errors import LayerlensError
from layerlens.extract.lineup import Lineup, choose_probe
from layerlens.models.adapters import load_model
from layerlens.models.tapped import TappedModel
from layerlens.training.architectures import ARCHITECTURES, CIFAR_SIZE, IMAGENET_SIZE, build_network

TOKENS = (32,)


@torch.inference_mode(False)
def list_layers(
    model: str | Path | nn.Module, *, taps: str | Sequence[str] | None = None, shape: Sequence[int] | None = None
) -> pd.DataFrame:
    """One row per tap. `macs` is cumulative, and includes the model's own exits. No weights are downloaded.

    Parameters
    ----------
    model : as for `extract`, or an architecture of `train`.
    taps : as for `extract`.
    shape : that of one input sample, for a model that does not state it. For text it is the count of tokens.
    """
    if model in ARCHITECTURES:
        shape = shape or (3, CIFAR_SIZE, CIFAR_SIZE)
        model = build_network(str(model), 1000 if shape[-1] == IMAGENET_SIZE else 100, shape[-1])
    adapter = load_model(model, pretrained=False)
    shape = shape or (TOKENS if adapter.takes_text else adapter.preprocessing.input_size)
    if not shape or min(shape) < 1:
        raise LayerlensError("Give the shape of one input sample, as in --shape 3,32,32.")
    noise = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    tapped = TappedModel(adapter, (torch.ones_like(noise).long() if adapter.takes_text else noise,), taps)
    lineup = Lineup.of(tapped, choose_probe(None, tapped, regression=False), classifier=False)
    costs = lineup.macs([tapped.own_head(position) for position in lineup.positions[lineup.probes :]])
    return pd.DataFrame(
        {
            "layer": lineup.positions,
            "name": [site.name for site in lineup.sites],
            "shape": [site.layout.shape for site in lineup.sites],
            "macs": costs.at_exits(),
            "cost": costs.at_exits() / costs.plain,
        }
    )
