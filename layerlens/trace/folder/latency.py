"""RUN/tables/latency.parquet: one row per policy that `bench` has timed. Unlike the others, it cannot be recomputed."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from layerlens.files.access import read_parquet, write_parquet
from layerlens.trace.folder.derived import current_files, record_files


def replace_latency(run: Path, origin: str, matching: dict[str, Any], add: dict[str, Any] | None = None) -> None:
    """Drop the `matching` rows, and `add` one."""
    file = run / "tables" / "latency.parquet"
    rows = read_parquet(file).to_pylist() if file in current_files(file.parent, origin) else []
    rows = [row for row in rows if any(row[key] != value for key, value in matching.items())] + [add] * bool(add)
    if rows:
        write_parquet(pa.table({key: [each.get(key) for each in rows] for row in rows for key in row}), file)
    record_files(file.parent, [file.name] if rows else [], origin, outdated=[file.name])
