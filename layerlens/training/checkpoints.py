"""The checkpoint that `train` writes: one safetensors file, with its description in the metadata."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from layerlens.data.source import Source
from layerlens.files.access import Damaged, require_known_version
from layerlens.files.arrays import read_description, write_arrays
from layerlens.files.tensors import read_own_tensors
from layerlens.files.weights import load_weights
from layerlens.training.architectures import build_network

KEY = "layerlens-checkpoint"
VERSION = 2


@dataclass
class Checkpoint:
    """`trained` and `reserved` are sample fingerprints. `optimizer` is empty once training has finished.

    Inside an epoch, `begun` holds its `steps` and `seconds` so far, and the `totals` of their losses and errors.
    """

    settings: dict[str, Any]
    classes: list[str]
    preprocessing: dict[str, Any]
    trained: np.ndarray
    reserved: np.ndarray
    history: list[dict[str, float]] = field(default_factory=list)
    begun: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    version: int = VERSION

    @property
    def epochs_done(self) -> int:
        return int(self.history[-1]["epoch"]) if self.history else 0

    def fingerprints_of(self, source: Source) -> np.ndarray:
        """Of the kind that this checkpoint holds."""
        return source.named_fingerprints() if self.version == 1 else source.fingerprints

    def known_contents(self, sources: Sequence[Source]) -> tuple[np.ndarray, np.ndarray]:
        """The contents in `sources` that trained the network, and those that it kept back."""
        contents = np.concatenate([source.fingerprints for source in sources])
        own = np.concatenate([self.fingerprints_of(source) for source in sources])
        return np.unique(contents[np.isin(own, self.trained)]), np.unique(contents[np.isin(own, self.reserved)])

    def network(self, path: Path) -> nn.Module:
        network = build_network(self.settings["architecture"], len(self.classes), self.settings["image_size"])
        load_weights(network, self.weights, f"{path} does not fit {self.settings['architecture']}")
        return network

    def save(self, path: Path) -> None:
        samples = {"trained": self.trained, "reserved": self.reserved}
        groups: dict[str, dict[str, Any]] = {"weights": self.weights, "optimizer": self.optimizer, "samples": samples}
        tensors = {f"{group}/{name}": tensor for group, named in groups.items() for name, tensor in named.items()}
        described = {key: getattr(self, key) for key in ("settings", "classes", "preprocessing", "history", "begun")}
        write_arrays(path, tensors, {KEY: {"version": self.version, **described}})


def read_checkpoint(path: Path) -> Checkpoint:
    described = None
    with suppress(Damaged):
        described = read_description(path, KEY)
    if described is None:
        raise Damaged(
            f"{path} is not a whole checkpoint from `layerlens train`. For other weights, name the "
            "architecture as MODEL (a timm name or file.py:function) and pass the file with --weights."
        )
    require_known_version(described["version"], VERSION, path)
    groups: dict[str, dict[str, Tensor]] = {"weights": {}, "optimizer": {}, "samples": {}}
    for key, tensor in read_own_tensors(path).items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    samples: dict[str, Any] = {name: tensor.numpy() for name, tensor in groups["samples"].items()}
    return Checkpoint(**described, **samples, weights=groups["weights"], optimizer=groups["optimizer"])
