"""The checkpoint that `train` writes: one safetensors file, with its description in the metadata."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from layerlens.errors import LayerlensError
from layerlens.networks.architectures import build_network
from layerlens.networks.weights import load_weights
from layerlens.store.files import reading, replacing, require_known_version

KEY = "layerlens-checkpoint"
VERSION = 1


@dataclass
class Checkpoint:
    """`trained` and `reserved` are sample fingerprints. `optimizer` is empty once training has finished."""

    settings: dict[str, Any]
    classes: list[str]
    preprocessing: dict[str, Any]
    trained: np.ndarray
    reserved: np.ndarray
    history: list[dict[str, float]] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)

    @property
    def epochs_done(self) -> int:
        return int(self.history[-1]["epoch"]) if self.history else 0

    def network(self, path: Path) -> nn.Module:
        network = build_network(self.settings["architecture"], len(self.classes), self.settings["image_size"])
        load_weights(network, self.weights, f"{path} does not fit {self.settings['architecture']}")
        return network

    def save(self, path: Path) -> None:
        samples = {"trained": torch.from_numpy(self.trained), "reserved": torch.from_numpy(self.reserved)}
        groups = {"weights": self.weights, "optimizer": self.optimizer, "samples": samples}
        tensors = {
            f"{group}/{name}": tensor.detach().cpu().contiguous()
            for group, named in groups.items()
            for name, tensor in named.items()
        }
        described = {key: getattr(self, key) for key in ("settings", "classes", "preprocessing", "history")}
        with replacing(path) as temporary:
            save_file(tensors, temporary, {KEY: json.dumps({"version": VERSION, **described})})


def read_checkpoint(path: Path) -> Checkpoint:
    with reading(path):
        try:
            with safe_open(path, "pt") as file:
                described = json.loads((file.metadata() or {})[KEY])
        except (KeyError, SafetensorError) as error:
            raise LayerlensError(
                f"{path} is not a whole checkpoint from `layerlens train`. For other weights, name the "
                "architecture as MODEL (a timm name or file.py:function) and pass the file with --weights."
            ) from error
        require_known_version(described.pop("version"), VERSION, path)
        groups: dict[str, dict[str, Tensor]] = {"weights": {}, "optimizer": {}, "samples": {}}
        for key, tensor in load_file(path).items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor
    samples: dict[str, Any] = {name: tensor.numpy() for name, tensor in groups["samples"].items()}
    return Checkpoint(**described, **samples, weights=groups["weights"], optimizer=groups["optimizer"])
