"""The safetensors files that layerlens writes, with a checksum that the format itself lacks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from layerlens.analysis.inputs import as_array
from layerlens.files.access import CHECKSUM, digest, reading, require_checksum, write_bytes


def write_arrays(path: Path, arrays: Mapping[str, Any], described: Mapping[str, Any] | None = None) -> None:
    """`arrays` may be torch tensors. Each value in `described` goes into the metadata as JSON."""
    arrays = {name: np.asarray(as_array(values), order="C") for name, values in arrays.items()}
    metadata = {key: json.dumps(value) for key, value in (described or {}).items()}
    write_bytes(save(arrays, metadata | {CHECKSUM: _checksum(arrays, metadata)}), path)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path), safe_open(path, "np") as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    if CHECKSUM in metadata:
        require_checksum(metadata.pop(CHECKSUM), _checksum(arrays, metadata), path)
    return arrays


def read_description(path: Path, key: str) -> Any:
    """None if the file has nothing under `key`."""
    with reading(path), safe_open(path, "np") as file:
        return json.loads((file.metadata() or {}).get(key, "null"))


def _checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    layout = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
    return digest(metadata, layout, *(arrays[name] for name in sorted(arrays)))
