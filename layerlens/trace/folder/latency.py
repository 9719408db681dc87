"""RUN/tables/latency.parquet: one row per policy that `bench` has timed. Unlike the others, it cannot be recomputed."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from layerlens.files.access import parquet_bytes, read_parquet
from layerlens.trace.folder.derived import Origin, our_files, publish, require_free, unchanged

LATENCY = "latency.parquet"
# What tables call the policy in RUN/policy.json.
CERTIFIED = "certified"


def latency_rows(run: Path) -> list[dict[str, Any]]:
    """The measurements of the run's present trace, without that of a policy which has been replaced."""
    origin, present = our_files(run / "tables").get(LATENCY), Origin.of([run])
    if origin is None or origin.traces != present.traces:
        return []
    rows = read_parquet(run / "tables" / LATENCY).to_pylist()
    return [row for row in rows if row["policy"] != CERTIFIED or origin.holds_in(present)]


def replace_latency(run: Path, origin: str, matching: dict[str, Any], add: dict[str, Any] | None = None) -> None:
    """Drop the `matching` rows, and `add` one. `origin` is the id of the trace that was measured.

    Whoever adds a certified policy's row holds `locked(run)`, and has checked that the policy is still the run's.
    """
    with unchanged([run], Origin((origin,))):
        rows = [row for row in latency_rows(run) if any(row[key] != value for key, value in matching.items())]
        if add:
            require_free(run / "tables", [LATENCY])
            rows.append(add)
        columns = {key: [each.get(key) for each in rows] for row in rows for key in row}
        made_from = Origin.of([run]) if CERTIFIED in columns.get("policy", ()) else Origin((origin,))
        files = {LATENCY: (parquet_bytes(pa.table(columns)), made_from)} if rows else {}
        publish(run / "tables", files, outdated=[LATENCY])
