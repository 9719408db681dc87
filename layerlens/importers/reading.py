"""`import`: from one file, or a file per layer, with labels and class names in them or beside them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import as_array
from layerlens.errors import LayerlensError
from layerlens.importers.bundles import NUMPY_SUFFIXES, TORCH_SUFFIXES, bundle_arguments, read_bundle
from layerlens.importers.columns import as_classes
from layerlens.importers.delimited import SEPARATORS, opened_text, read_delimited_chunks
from layerlens.importers.frames import frame_arguments
from layerlens.importers.parquet import read_parquet_chunks
from layerlens.importers.roles import ALIASES, ask_for, assign_roles, numbered_order, plain, some
from layerlens.store.files import digest, read_json
from layerlens.trace import Trace
from layerlens.trace.construction import logit_fields, prediction_fields

TEXT_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
SUFFIXES = NUMPY_SUFFIXES + TORCH_SUFFIXES + PARQUET_SUFFIXES + TEXT_SUFFIXES
UNLABELLED = "none"


def read_trace(
    files: str | Path | Sequence[str | Path],
    *,
    labels: str | Path | None = None,
    classes: str | Path | None = None,
    keys: Mapping[str, str] | None = None,
    layers: Sequence[str] | None = None,
    **options: Any,
) -> Trace:
    """A trace from cached outputs. `labels` and `classes` are files, and `labels="none"` says that there are none.

    `keys` names the key or column for a role, as in {"labels": "truth"}. `options` are those of `Trace.from_logits`.
    The logits stay on disk, and are checked when they are saved or analysed.
    """
    paths, keys = (
        [Path(file).expanduser() for file in ([files] if isinstance(files, str | Path) else files)],
        keys or {},
    )
    if len(paths) > 1 and (order := numbered_order([str(path) for path in paths])):
        paths = list(map(Path, order))
    found = [_arguments(path, keys, layers) for path in paths]
    arguments = found[0][0] if len(paths) == 1 else _as_layers([each for each, _ in found], paths)
    for role, file in (("labels", labels), ("classes", classes)):
        if file == UNLABELLED:
            arguments.pop(role, None)
        elif file is not None:
            arguments[role] = _column(Path(file).expanduser(), role, keys)
    if "labels" not in arguments and labels is None and (unused := found[0][1]):
        raise LayerlensError(f"{ask_for('labels', unused, paths[0])} If there are none, pass --labels {UNLABELLED}.")
    arguments |= {name: value for name, value in {"layers": layers, **options}.items() if value is not None}
    if "logits" in arguments:
        fields = logit_fields(**{k: v for k, v in arguments.items() if k not in ("prediction", "confidence")})
    elif "prediction" in arguments:
        fields = prediction_fields(**{k: v for k, v in arguments.items() if k not in ("probabilities", "raw")})
    else:
        raise LayerlensError(f"{paths[0]} has confidences but no predictions. Name them with --key prediction=NAME.")
    fields["provenance"]["imported_from"] = paths[0].name
    chosen = [dict(keys), repr(options), fields["layers"], fields["labels"], fields["split"] == "cal"]
    return Trace(**fields, resume_key=digest(_stamp(paths), *chosen))


def _suffix(file: Path) -> str:
    if not file.exists():
        raise LayerlensError(f"There is no file at {file}.")
    if (suffix := file.suffix.lower()) not in SUFFIXES:
        raise LayerlensError(
            f"Cannot import {file}: expected {', '.join(SUFFIXES)}. A pickle is never loaded, since it could run code. "
            "Load it yourself, and save it with numpy.savez(file, logits=..., labels=...)."
        )
    return suffix


def _chunks(file: Path, keys: Mapping[str, str]) -> Iterator[pd.DataFrame]:
    is_text = file.suffix.lower() in TEXT_SUFFIXES
    return read_delimited_chunks(file, keys.values()) if is_text else read_parquet_chunks(file)


def _stamp(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    """What changes whenever these files do."""
    files = (file for path in paths for file in (path, *sorted(path.rglob("*"))))
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _arguments(file: Path, keys: Mapping[str, str], layers: Sequence[str] | None) -> tuple[dict[str, Any], list[str]]:
    if _suffix(file) in TEXT_SUFFIXES + PARQUET_SUFFIXES:
        return frame_arguments(_chunks(file, keys), keys, layers, file)
    return bundle_arguments(file, keys)


def _as_layers(each: list[dict[str, Any]], paths: list[Path]) -> dict[str, Any]:
    """Each file is one layer, and all must agree about the samples."""
    joined: dict[str, Any] = each[0] | {"layers": [path.stem for path in paths], "order": "layers-first"}
    for arguments, path in zip(each, paths, strict=True):
        for role in ("labels", "ids", "split", "classes"):
            ours, first = (as_array(given.get(role, ())).astype(str) for given in (arguments, each[0]))
            if not np.array_equal(ours, first):
                raise LayerlensError(
                    f"{path} and {paths[0]} differ in their {role}, so they are not layers of one run."
                )
    for role, dimensions in (("logits", 2), ("prediction", 1), ("confidence", 1)):
        if role in joined:
            parts = [as_array(arguments.get(role, ())) for arguments in each]
            joined[role] = [part[0] if part.ndim > dimensions and len(part) == 1 else part for part in parts]
            if odd := [str(path) for path, part in zip(paths, joined[role], strict=True) if part.ndim != dimensions]:
                raise LayerlensError(f"Each file must hold one layer's {role}, but {some(odd)} does not.")
    return joined


def _column(file: Path, role: str, keys: Mapping[str, str]) -> Any:
    """The labels or class names in a file of their own: an array, a table, a JSON list, or one per line."""
    if file.suffix.lower() == ".json":
        listed = read_json(file)
        if not isinstance(listed, list):
            raise LayerlensError(f"{file} must hold a list of the {role}, in order.")
        return listed
    if (suffix := _suffix(file)) in TEXT_SUFFIXES:
        with opened_text(file) as text:
            lines = [line.strip() for line in text.read().strip().splitlines()] or [""]
        if suffix == ".txt" or not set(lines[-1]) & set(SEPARATORS):
            values = pd.Series(
                [line.strip('"') for line in lines[plain(lines[0]) in ALIASES[role] :] if line], dtype=object
            )
            return as_classes(values) if role == "labels" else values.to_numpy(str)
    content = (
        read_bundle(file)
        if suffix in NUMPY_SUFFIXES + TORCH_SUFFIXES
        else dict(pd.concat([pd.DataFrame(), *_chunks(file, keys)]).items())
    )
    if not (names := list(content) if len(content) == 1 else assign_roles(content, {}, file).get(role)):
        raise LayerlensError(f"{file} must have one column or array, or one named `{role}`. It has: {some(content)}.")
    return as_classes(found) if isinstance(found := content[names[0]], pd.Series) else found
