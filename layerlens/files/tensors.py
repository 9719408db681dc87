"""Files of torch tensors, read without running any code from them."""

import pickle
import threading
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path, PosixPath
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

_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# Plain values that training scripts save beside their weights. NumPy's arrays are not among them, since they can
# hold objects.
PLAIN_VALUES: list[Any] = [
    Namespace,
    PosixPath,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),  # Its name before NumPy 2.
    *(type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]),
]
_allow_list_lock = threading.Lock()


def read_own_tensors(path: Path) -> dict[str, torch.Tensor]:
    """From a file of `write_arrays`."""
    return {name: torch.from_numpy(array) for name, array in read_arrays(path).items()}


def read_tensors(path: Path) -> Any:
    """Anyone's file. It is mapped, except in the format from before torch 1.6."""
    with reading(path):
        if _is_safetensors(path):
            return load_file(path)
        try:
            with _allowing_plain_values():
                return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, TypeError) as error:
            raise LayerlensError(
                f"{path} is damaged, or holds more than tensors and would run code as it loads. If you trust it, "
                "load it yourself and save only tensors: a model's state_dict(), or a dict of logits and labels."
            ) from error


def _is_safetensors(path: Path) -> bool:
    """By content, since files in the hub's cache have no suffix: 8 bytes of length, and then a JSON header."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


@contextmanager
def _allowing_plain_values() -> Iterator[None]:
    """torch has one allow-list for the whole process. It is left as it was found, with the host's own entries."""
    with _allow_list_lock:
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([value for value in PLAIN_VALUES if value not in allowed]):
            yield


def read_tensors_on_disk(path: Path) -> Any:
    """As `read_tensors`, but each large float tensor is a float32 array in a temporary file."""
    leaves, structure = tree_flatten(read_tensors(path))

    def chunks(leaf: int) -> Iterator[np.ndarray]:
        for index in _indices(leaves[leaf].shape):
            # Mapped afresh, because mapped pages count as resident until they are unmapped.
            yield as_array(tree_leaves(read_tensors(path))[leaf][index]).reshape(-1)

    is_mapped = _is_safetensors(path) or zipfile.is_zipfile(path)
    for at, leaf in enumerate(leaves):
        if is_mapped and isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel() > CHUNK_VALUES:
            leaves[at] = spilled(chunks(at)).reshape(leaf.shape)
    return tree_unflatten(leaves, structure)


def _indices(shape: tuple[int, ...]) -> list[tuple[Any, ...]]:
    """Of bounded pieces that cover an array in order."""
    if (inner := prod(shape[1:])) <= CHUNK_VALUES:
        return [(rows,) for rows in spans(shape[0], CHUNK_VALUES // inner)]
    return [(first, *rest) for first in range(shape[0]) for rest in _indices(shape[1:])]
