"""A benchmark in plain words."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from layerlens.planning.goals import SHARES
from layerlens.report.text import grid
from layerlens.tables.measures import has_values
from layerlens.trace.full_model import LAST_PROBE


def describe_bench(result: Mapping[str, Any]) -> str:
    full = "full model, to the last probe" if result["full_model"] == LAST_PROBE else "full model"
    names = {"": result["policy"], "full_": full, "cut_": f"plain cut at layer {result['cut_layer']}"}
    formats = {"throughput": ("samples/s", ",.1f")}
    formats |= {f"latency_{name}_ms": (f"{name} ms", ".2f") for name in ("mean", "median", "p95")}
    rows = [
        {"model": name} | {key: result.get(prefix + key) for key in (*SHARES, *formats)}
        for prefix, name in names.items()
        if prefix + "throughput" in result
    ]
    frame = pd.DataFrame(rows)
    measured = {name: (name, ".1%") for name in reversed(SHARES) if has_values(frame, name)}
    return (
        f"{grid(frame, {'model': ('', 's')} | measured | formats)}\n\n"
        f"In batches of {result['batch_size']}: {result['speedup']:.2f} times the full model's throughput "
        f"({result['predicted_speedup']:.2f} predicted).\n"
        f"One sample at a time, as in the ms columns: {result['latency_speedup']:.2f} times as fast on average.\n"
        f"Measured on {result['samples']:,} samples, on {result['device']}, without decoding."
    )
