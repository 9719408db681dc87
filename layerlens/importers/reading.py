"""`import`: from one file, or a file per layer, with labels and class names in them or beside them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerlens.analysis.inputs import as_array
from layerlens.errors import LayerlensError, some
from layerlens.files.access import digest
from layerlens.importers.bundles import bundle_arguments
from layerlens.importers.frames import frame_arguments
from layerlens.importers.kinds import PARQUET_SUFFIXES, TEXT_SUFFIXES, suffix_of, table_chunks
from layerlens.importers.roles import ask_for, numbered_order
from layerlens.importers.side_files import read_side_file
from layerlens.trace import Trace
from layerlens.trace.construction import logit_fields, prediction_fields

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
    # A key for labels or classes is about their own file, if they have one.
    beside = {"labels": labels, "classes": classes}
    found = [_arguments(path, {k: name for k, name in keys.items() if not beside.get(k)}, layers) for path in paths]
    arguments = found[0][0] if len(paths) == 1 else _as_layers([each for each, _ in found], paths)
    for role, file in beside.items():
        if file == UNLABELLED:
            arguments.pop(role, None)
        elif file is not None:
            arguments[role] = read_side_file(
                Path(file).expanduser(), role, keys, arguments.get("ids") if role == "labels" else None
            )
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


def _stamp(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    """What changes whenever these files do."""
    files = (file for path in paths for file in (path, *sorted(path.rglob("*"))))
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _arguments(file: Path, keys: Mapping[str, str], layers: Sequence[str] | None) -> tuple[dict[str, Any], list[str]]:
    if suffix_of(file) in TEXT_SUFFIXES + PARQUET_SUFFIXES:
        return frame_arguments(table_chunks(file, keys), keys, layers, file)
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
