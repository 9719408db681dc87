"""RUN/manifest.json, which says what a run holds, and the mark of a run that a command has not finished."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from layerlens.errors import LayerlensError
from layerlens.files.access import Damaged, read_document, read_json, read_parquet

FORMAT = "layerlens-trace"
VERSION = 2
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"
SAMPLES = "samples.parquet"
THUMBNAILS = "thumbnails.parquet"
EXCERPTS = "excerpts.parquet"
LAPLACE = "laplace.safetensors"
# The folder, within a run, of the training samples' trace.
FOLDS = "folds"
# The columns that identify a row of predictions or logits.
KEYS = ["sample_id", "layer"]


def unfinished_work(run: Path) -> dict[str, Any] | None:
    """The `command` that has work left on the run, and its `settings`. Another file of that name does not count."""
    with suppress(Damaged):
        begun = read_json(run / UNFINISHED)
        if isinstance(begun, dict) and set(begun) == {"command", "settings"}:
            return begun if begun["command"] in ("extract", "import") else None
    return None


def read_manifest(run: Path) -> dict[str, Any]:
    """Of a run that is complete. An earlier trace does not count while a command has work left there."""
    if begun := unfinished_work(run):
        raise LayerlensError(f"{run} is unfinished. Run the same `layerlens {begun['command']}` again to finish it.")
    return present_manifest(run)


def present_manifest(run: Path) -> dict[str, Any]:
    if not (run / MANIFEST).exists():
        raise LayerlensError(f"There is no run at {run}. Make one with `layerlens extract` or `layerlens import`.")
    return read_document(run / MANIFEST, FORMAT, VERSION)


def listed_files(manifest: dict[str, Any]) -> set[str]:
    """The files of a trace, by their paths in the run."""
    optional = {THUMBNAILS: manifest.get("has_thumbnails"), LAPLACE: manifest.get("has_posterior")}
    optional[EXCERPTS] = manifest.get("has_excerpts")
    parts = [name for names in manifest["parts"].values() for name in names]
    return {SAMPLES, *parts, *(name for name, is_there in optional.items() if is_there)}


def read_part(run: Path, manifest: dict[str, Any], name: str, columns: list[str] | None = None) -> pa.Table:
    """One of a run's Parquet files, other than the logits."""
    table = read_parquet(run / name, columns, manifest.get("crcs", {}).get(name))
    if missing := set(columns or ["sample_id"]) - set(table.column_names):
        raise Damaged(f"{run / name} has lost its column {min(missing)}. Restore it, or make the run again.")
    return table


def require_rows(table: pa.Table, ids: pa.ChunkedArray, layer: np.ndarray, path: Path) -> None:
    """Values are read by position, so refuse a file whose rows another program has sorted or regrouped."""
    has_keys = set(KEYS) <= set(table.column_names)
    if not (has_keys and table["sample_id"].cast(ids.type).equals(ids) and np.array_equal(table["layer"], layer)):
        raise Damaged(
            f"{path} is damaged or was rewritten: its rows do not follow those of {SAMPLES}. "
            "Restore it, or make the run again."
        )
