"""Reading weights without running any code from the file, and checking that they fit."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from layerlens.errors import LayerlensError
from layerlens.files.tensors import read_tensors

NESTING_KEYS = ("state_dict", "model_state_dict", "model")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def read_weights(path: Path) -> dict[str, Tensor]:
    content = read_tensors(path)
    if isinstance(content, Mapping):
        content = next((content[key] for key in NESTING_KEYS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise LayerlensError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    return dict(content)


def without_wrappers(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop the prefixes that DistributedDataParallel and torch.compile add to every name."""
    for prefix in WRAPPER_PREFIXES:
        if weights and all(name.startswith(prefix) for name in weights):
            return without_wrappers({name.removeprefix(prefix): value for name, value in weights.items()})
    return dict(weights)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], complaint: str) -> None:
    expected = module.state_dict()
    given = weights if expected.keys() & weights.keys() else without_wrappers(weights)
    faults = {
        "missing": [name for name in expected if name not in given and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in given if name not in expected],
        "of another shape": [
            f"{name}, {tuple(given[name].shape)} instead of {tuple(tensor.shape)}"
            for name, tensor in expected.items()
            if name in given and given[name].shape != tensor.shape
        ],
    }
    if causes := [f"{len(names)} {fault} (first: {names[0]})" for fault, names in faults.items() if names]:
        raise LayerlensError(f"{complaint}. Of its tensors: {'; '.join(causes)}.")
    module.load_state_dict(given, strict=False)


def weights_hash(module: nn.Module) -> str:
    total = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, Tensor):
            total.update(name.encode())
            total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()[:16]
