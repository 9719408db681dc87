"""Logits cached with `numpy.savez`."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from layerlens.errors import LayerlensError
from layerlens.trace import Trace

ARGUMENT_OF_KEY = {name: name for name in ("logits", "labels", "split", "cost", "layers", "classes", "ids")} | {
    "label": "labels",
    "splits": "split",
    "costs": "cost",
    "sample_id": "ids",
    "sample_ids": "ids",
}


def read_npz(file: str | Path, **options: Any) -> Trace:
    """A trace from an `.npz` whose keys are the arguments of `Trace.from_logits`, which gets the `options`."""
    file = Path(file).expanduser()
    if not file.is_file():
        raise LayerlensError(f"There is no file at {file}.")
    if not zipfile.is_zipfile(file):
        raise LayerlensError(f"{file} is not a whole .npz file. Save one with numpy.savez(file, logits=, labels=).")
    with np.load(file, allow_pickle=False) as archive:
        keys = {ARGUMENT_OF_KEY[key.lower()]: key for key in archive if key.lower() in ARGUMENT_OF_KEY}
        others = sorted(set(archive) - set(keys.values()))
        if absent := "logits" if "logits" not in keys else "labels" if others and "labels" not in keys else None:
            raise LayerlensError(f"{file} has no array named `{absent}`. It has: {', '.join(archive)}.")
        arrays = {argument: _array(archive, key, file) for argument, key in keys.items()}
    trace = Trace.from_logits(**arrays, **options)
    described = replace(trace, provenance=trace.provenance | {"imported_from": file.name})
    return replace(described, known_readings=trace.readings)


def _array(archive: Any, key: str, file: Path) -> Any:
    try:
        return archive[key]
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise LayerlensError(
                f"`{key}` in {file} holds Python objects, which could run code as they load. "
                "Save it as numbers, or as text with array.astype(str)."
            ) from error
        raise LayerlensError(f"Cannot read `{key}` in {file}, which is damaged: {error}") from error
