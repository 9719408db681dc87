"""Files of named arrays: .npz, .npy, .pt and .safetensors. They need not fit in memory."""

import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from layerlens.analysis.inputs import as_array
from layerlens.errors import LayerlensError
from layerlens.files.access import reading
from layerlens.files.mapped import spill
from layerlens.importers.roles import ask_for, assign_roles, numbered_order

NUMPY_SUFFIXES, TORCH_SUFFIXES = (".npz", ".npy"), (".pt", ".pth", ".safetensors")
ZIP_HEADER_BYTES = 30


def read_bundle(file: Path) -> dict[str, Any]:
    """A file with a single unnamed value gives it under the name ''."""
    with reading(file):
        if file.suffix.lower() in TORCH_SUFFIXES:
            # torch takes seconds to import, and only its own files need it.
            from layerlens.files.tensors import read_tensors_on_disk

            content = read_tensors_on_disk(file)
            return (
                {str(key): value for key, value in content.items()} if isinstance(content, Mapping) else {"": content}
            )
        with file.open("rb") as stream:
            if file.suffix.lower() == ".npy":
                return {"": _mapped(stream, file, "the array")}
            try:
                with zipfile.ZipFile(stream) as archive:
                    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
                    return {name: _member(archive, member, stream, file) for name, member in members.items()}
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise ValueError(error) from error


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, stream: IO[bytes], file: Path) -> np.ndarray:
    name = f"`{member.filename.removesuffix('.npy')}`"
    with archive.open(member) as packed, tempfile.TemporaryFile() as unpacked:
        if member.compress_type != zipfile.ZIP_STORED:
            while content := packed.read(1 << 22):
                spill(content, unpacked)
            unpacked.seek(0)
            return _mapped(unpacked, file, name)
        while packed.read(1 << 22):
            pass  # Reading to the end checks the member's checksum.
    stream.seek(member.header_offset + ZIP_HEADER_BYTES - 4)
    stream.seek(int(np.frombuffer(stream.read(4), "<u2").sum()), 1)
    return _mapped(stream, file, name)


def _mapped(stream: IO[bytes], file: Path, name: str) -> np.ndarray:
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise LayerlensError(
            f"In {file}, {name} holds Python objects, which could run code as they load. "
            "Save it as numbers, or as text with array.astype(str)."
        )
    if not np.prod(shape):
        return np.empty(shape, dtype)
    return np.memmap(stream, dtype, "r", stream.tell(), shape or (1,), "F" if fortran else "C")


def bundle_arguments(file: Path, chosen: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The arguments of `Trace.from_logits` in a file, and the keys that were not used."""
    content = read_bundle(file)
    if "" in content:
        inner = content.pop("")
        # torch.save((logits, labels)) is as common as a list of layers.
        is_pair = isinstance(inner, list | tuple) and len(inner) == 2 and as_array(inner[1]).ndim == 1
        content = {"logits": inner[0], "labels": inner[1]} if is_pair else {"logits": inner}
    roles = assign_roles(content, chosen, file)
    others = [name for name in content if not any(name in found for found in roles.values())]
    if "logits" not in roles and "confidence" not in roles:
        tall = [name for name in others if isinstance(content[name], list | Mapping) or np.ndim(content[name]) >= 2]
        if not tall or not (layers := tall if len(tall) == 1 else numbered_order(tall)):
            raise ask_for("logits", content, file)
        roles["logits"], others = layers, [name for name in others if name not in layers]
    arguments = {role: content[found[0]] for role, found in roles.items()}
    if len(per_layer := roles.get("logits", [])) > 1:
        arguments = {"layers": per_layer} | arguments | {"logits": [content[name] for name in per_layer]}
    elif isinstance(named := arguments.get("logits"), Mapping):
        arguments = {"layers": list(map(str, named))} | arguments | {"logits": list(named.values())}
    return arguments, others
