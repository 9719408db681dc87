"""Reading weights without running any code from the file, and checking that they fit."""

import hashlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from layerlens.errors import LayerlensError, some
from layerlens.files.tensors import read_tensors
from layerlens.progress import note

# Where a checkpoint holds several state dicts, the first of these is the model's.
MODEL_KEYS = ("state_dict", "model_state_dict", "model", "net", "network")
# Lightning saves the class weights of the loss function among the model's tensors.
LOSS_WEIGHTS = re.compile(r"\w*(criterion|loss)\w*\.(pos_)?weight")


def read_weights(path: Path) -> dict[str, Tensor]:
    """The state dict in a file, alone or among the other contents of a training checkpoint."""
    found = _state_dicts(read_tensors(path))
    if not found:
        raise LayerlensError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    if len(found) == 1:
        return next(iter(found.values()))
    for key in MODEL_KEYS:
        if key in found:
            note(f"Using the weights under `{key}` in {path}, not those under {some(sorted(found.keys() - {key}))}.")
            return found[key]
    raise LayerlensError(
        f"{path} holds several sets of weights: {some(found)}. Save the one that you mean as a file of its own, "
        "with torch.save(checkpoint[NAME], path)."
    )


def _state_dicts(content: Any, place: str = "") -> dict[str, dict[str, Tensor]]:
    """Every mapping of names to tensors in `content`, by the keys that lead to it."""
    # An optimiser's state has numbers for keys.
    if not isinstance(content, Mapping) or not content or not all(isinstance(key, str) for key in content):
        return {}
    if all(isinstance(value, Tensor) for value in content.values()):
        return {place: dict(content)}
    found = {}
    for key, value in content.items():
        found.update(_state_dicts(value, f"{place}/{key}" if place else key))
    return found


def without_wrappers(weights: Mapping[str, Tensor], expected: Collection[str] = ()) -> dict[str, Tensor]:
    """Drop the prefixes that wrappers such as DistributedDataParallel, torch.compile and Lightning add to every name.

    Parameters
    ----------
    weights
        A state dict.
    expected
        The model's own names. Without them every shared prefix goes, even one that belongs to the model.
    """
    own = set(expected)
    forms = [{name: value for name, value in weights.items() if name in own or not LOSS_WEIGHTS.fullmatch(name)}]
    while prefix := _shared_prefix(forms[-1]):
        forms.append({name.removeprefix(prefix): value for name, value in forms[-1].items()})
    if not own:
        return forms[-1]
    return max(forms, key=lambda form: len(own & form.keys()))


def _shared_prefix(names: Collection[str]) -> str | None:
    prefixes = {name[: name.find(".") + 1] for name in names}
    return prefixes.pop() if len(prefixes) == 1 else None


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], complaint: str) -> None:
    """Load `weights` into `module`, if they are exactly its tensors. Otherwise the error opens with `complaint`."""
    expected = module.state_dict()
    given = without_wrappers(weights, expected)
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
