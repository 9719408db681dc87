"""Files of named arrays: .npz, .npy, .pt and .safetensors. They need not fit in memory."""

import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import as_array, as_column
from layerlens.errors import LayerlensError
from layerlens.files.access import reading
from layerlens.files.mapped import spill
from layerlens.importers.cells import as_ids
from layerlens.importers.content import Content
from layerlens.importers.ordering import numbered_order
from layerlens.importers.roles import ask_for, assign_roles, named_ids, open_to_roles, unassigned
from layerlens.tabular.kept import Kept
from layerlens.tabular.names import ALIASES, plain
from layerlens.trace.arrays import as_texts

NUMPY_SUFFIXES, TORCH_SUFFIXES = (".npz", ".npy"), (".pt", ".pth", ".safetensors")
BUNDLE_SUFFIXES = NUMPY_SUFFIXES + TORCH_SUFFIXES
UNNAMED = "the array"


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
                    return {name: _member(archive, member, file) for name, member in members.items()}
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise ValueError(error) from error


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: Path) -> np.ndarray:
    """Copied to a temporary file, since only a file of its own can be mapped."""
    with archive.open(member) as packed, tempfile.TemporaryFile() as unpacked:
        while content := packed.read(1 << 22):
            spill(content, unpacked)
        unpacked.seek(0)
        return _mapped(unpacked, file, f"`{member.filename.removesuffix('.npy')}`")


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


def bundle_content(file: Path, chosen: Mapping[str, str], kept: Kept) -> Content:
    arrays = read_bundle(file)
    if "" in arrays:
        inner = arrays.pop("")
        # torch.save((logits, labels)) is as common as a list of layers.
        is_pair = isinstance(inner, list | tuple) and len(inner) == 2 and as_array(inner[1]).ndim == 1
        arrays = {UNNAMED: inner[0], "labels": inner[1]} if is_pair else {UNNAMED: inner}
    columns = kept_arrays(arrays, kept)
    arrays = {name: arrays[name] for name in open_to_roles(arrays, kept, chosen)}
    roles = assign_roles(arrays, chosen, file)
    if "logits" not in roles and "confidence" not in roles:
        roles["logits"] = _logit_keys(arrays, roles, file)
    if "ids" not in chosen and (ids := named_ids(unassigned(arrays, roles), file)):
        roles["ids"] = [ids]
    content = Content(file, sources=roles, unused=unassigned(arrays, roles), kept=columns)
    for role, names in roles.items():
        setattr(content, role, arrays[names[0]])
    if len(roles.get("logits", [])) > 1:
        content.logits = {name: arrays[name] for name in roles["logits"]}
    elif "logits" not in chosen:
        _refuse_top_values(content, arrays)
    if isinstance(content.logits, Mapping):
        content.layers = list(map(str, content.logits)) if content.layers is None else content.layers
        content.logits = [one_layer(as_array(layer)) for layer in content.logits.values()]
    content.identifiers = identifiers_among({name: arrays[name] for name in (*roles.get("ids", []), *content.unused)})
    content.identifiers |= identifiers_among({name: column.to_numpy() for name, column in columns.items()})
    return content


def kept_arrays(arrays: Mapping[str, Any], kept: Kept) -> dict[str, pd.Series]:
    def column(key: str) -> pd.Series:
        values = as_column(as_array(arrays[key], keep_text=True), None, f"`{key}`")
        return pd.Series(as_texts(values) if values.dtype.kind in "SU" else np.array(values))

    return {name: column(key) for name, key in kept.among(arrays).items()}


def one_layer(logits: np.ndarray) -> np.ndarray:
    """A binary classifier's layer may be a single logit per sample."""
    return logits[:, None] if logits.ndim == 1 else logits


def identifiers_among(arrays: Mapping[str, Any], count: int | None = None) -> dict[str, np.ndarray]:
    """The arrays that hold a whole number or a text per sample."""
    found = {}
    for name, values in arrays.items():
        is_flat_list = isinstance(values, list | tuple) and all(isinstance(value, int | str) for value in values)
        if is_flat_list or getattr(values, "ndim", 0) == 1:
            column = as_array(values, keep_text=True)
            if count in (None, len(column)) and (column.dtype.kind in "iuOSU" or plain(name) in ALIASES["ids"]):
                found[name] = as_ids(column)
    return found


def _logit_keys(arrays: dict[str, Any], roles: dict[str, list[str]], file: Path) -> list[str]:
    if "prediction" in roles and _are_fractional(arrays[roles["prediction"][0]]):
        # As transformers' Trainer saves its logits.
        return roles.pop("prediction")
    free = unassigned(arrays, roles)
    if UNNAMED in free:
        return [UNNAMED]
    tall = [name for name in free if _are_layers(arrays[name])] or [n for n in free if _are_fractional(arrays[n])]
    if not tall or not (layers := tall if len(tall) == 1 else numbered_order(tall)):
        raise ask_for("logits", arrays, file)
    return layers


def _are_layers(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return bool(values) and not isinstance(values[0], int | str)
    return isinstance(values, Mapping) or np.ndim(values) >= 2


def _are_fractional(values: Any) -> bool:
    if isinstance(values, Mapping | list | tuple) or not np.ndim(values):
        return False
    first = as_array(values).flat[:1000]
    return first.dtype.kind == "f" and bool((np.isfinite(first) & (first != first.round())).any())


def _refuse_top_values(content: Content, arrays: Mapping[str, Any]) -> None:
    """What torch.topk returns: the largest values in order, beside the classes that they belong to."""
    shape: tuple[int, ...] = getattr(content.logits, "shape", ())
    for name in content.unused:
        if len(shape) > 1 and getattr(arrays[name], "shape", None) == shape and not _are_fractional(arrays[name]):
            first = as_array(content.logits).flat[: 1000 * shape[-1]].reshape(-1, shape[-1])
            if (np.diff(first) <= 0).all():
                raise LayerlensError(
                    f"{content.file} seems to hold each sample's top {shape[-1]} values, with their classes in "
                    f"`{name}`. Save the logits of all classes, or `prediction` and `confidence`. "
                    f"If these are all the logits, pass --key logits={content.sources['logits'][0]}."
                )
