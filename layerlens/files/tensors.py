"""Files of torch tensors, read without running any code from them."""

import pickle
import zipfile
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from layerlens.analysis.inputs import as_array
from layerlens.analysis.parallel import spans
from layerlens.errors import LayerlensError
from layerlens.files.access import reading
from layerlens.files.arrays import read_arrays
from layerlens.files.mapped import CHUNK_VALUES, spilled


def read_own_tensors(path: Path) -> dict[str, torch.Tensor]:
    """From a file of `write_arrays`."""
    return {name: torch.from_numpy(array) for name, array in read_arrays(path).items()}


def read_tensors(path: Path) -> Any:
    """Anyone's file. It is mapped, except in the format from before torch 1.6."""
    with reading(path):
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
            raise LayerlensError(
                f"{path} is damaged, or holds more than tensors and would run code as it loads. If you trust it, "
                "load it yourself and save only tensors: a model's state_dict(), or a dict of logits and labels."
            ) from error


def read_tensors_on_disk(path: Path) -> Any:
    """As `read_tensors`, but each large float tensor is a float32 array in a temporary file."""
    leaves, structure = tree_flatten(read_tensors(path))

    def chunks(leaf: int) -> Iterator[np.ndarray]:
        for index in _indices(leaves[leaf].shape):
            # Mapped afresh, because mapped pages count as resident until they are unmapped.
            yield as_array(tree_leaves(read_tensors(path))[leaf][index]).reshape(-1)

    is_mapped = path.suffix.lower() == ".safetensors" or zipfile.is_zipfile(path)
    for at, leaf in enumerate(leaves):
        if is_mapped and isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel() > CHUNK_VALUES:
            leaves[at] = spilled(chunks(at)).reshape(leaf.shape)
    return tree_unflatten(leaves, structure)


def _indices(shape: tuple[int, ...]) -> list[tuple[Any, ...]]:
    """Of bounded pieces that cover an array in order."""
    if (inner := prod(shape[1:])) <= CHUNK_VALUES:
        return [(rows,) for rows in spans(shape[0], CHUNK_VALUES // inner)]
    return [(first, *rest) for first in range(shape[0]) for rest in _indices(shape[1:])]
