"""RUN/predictions: one narrow row per sample and layer, samples in the trace's order."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from layerlens.analysis.parallel import spans
from layerlens.errors import LayerlensError
from layerlens.files.access import write_parquet
from layerlens.trace.folder.manifest import KEYS, read_part, require_rows

PART_ROWS = 1 << 20


def tidy(samples: pa.Table, per_layer: Mapping[str, np.ndarray]) -> pa.Table:
    """Each row of `samples` once per layer, beside the columns of shape (layers, samples)."""
    layers = len(next(iter(per_layer.values())))
    table = samples.take(np.repeat(np.arange(len(samples)), layers))
    table = table.append_column("layer", pa.array(np.tile(np.arange(layers, dtype=np.int32), len(samples))))
    for name, values in per_layer.items():
        table = table.append_column(name, pa.array(values.T.ravel()))
    return table


def write_predictions(run: Path, samples: pa.Table, per_layer: Mapping[str, np.ndarray]) -> list[str]:
    parts = []
    for number, rows in enumerate(spans(len(samples), PART_ROWS // len(next(iter(per_layer.values()))))):
        parts.append(f"predictions/part-{number:05}.parquet")
        part = tidy(samples[rows], {name: values[:, rows] for name, values in per_layer.items()})
        write_parquet(part, run / parts[-1])
    return parts


def read_predictions(
    run: Path, manifest: dict[str, Any], ids: pa.ChunkedArray, columns: Sequence[str], rows: np.ndarray
) -> list[np.ndarray]:
    """The named columns as (layers, samples), for the samples at `rows` of all `ids`."""
    pieces, start, layers = [], 0, len(manifest["layers"])
    for part in manifest["parts"]["predictions"]:
        # A checksum already vouches for the order of the rows, but the earliest runs have none.
        keys = [] if part in manifest.get("crcs", {}) else KEYS
        table = read_part(run, manifest, part, [*keys, *columns])
        count = len(table) // layers
        if keys:
            sample, layer = np.divmod(np.arange(count * layers), layers)
            require_rows(table, ids.take(start + sample), layer, run / part)
        inside = rows[slice(*np.searchsorted(rows, [start, start + count]))] - start
        pieces.append([table[name].to_numpy().reshape(count, -1).take(inside, axis=0).T for name in columns])
        start += count
    if start != len(ids):
        raise LayerlensError(f"{run / 'predictions'} holds {start:,} samples, not {len(ids):,}.")
    return [np.ascontiguousarray(np.concatenate(column, axis=1)) for column in zip(*pieces, strict=True)]
