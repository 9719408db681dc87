"""Times at the batch size that will be served, from those that extraction measured in batches and one at a time."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from layerlens.analysis.costs import Costs
from layerlens.files.access import read_document, write_document
from layerlens.trace import Trace

FORMAT, VERSION = "layerlens-times", 1


def times_file(run: Path) -> Path:
    return run / "heads" / "times.json"


def write_times(run: Path, trace_id: str, batch_size: int, one_at_a_time: Costs) -> None:
    """`batch_size` is that of the trace's own times."""
    content = {"trace": trace_id, "batch_size": batch_size, "one_at_a_time": asdict(one_at_a_time)}
    write_document(content, times_file(run), FORMAT, VERSION)


def timed_at(trace: Trace, batch_size: int | None) -> Trace | None:
    """The trace with its times at this batch size, or None if its run has not measured them.

    A batch costs a fixed time and a time per sample. Batches larger than those measured count as those.
    """
    if batch_size is None or trace.times is None:
        return trace
    file = trace.path and times_file(trace.path)
    stored = read_document(file, FORMAT, VERSION) if file and file.exists() else None
    if stored is None or stored["trace"] != trace.id:
        return trace if batch_size >= trace.provenance.get("batch_size", np.inf) else None
    if batch_size >= (measured := stored["batch_size"]):
        return trace
    single, batched = Costs(**stored["one_at_a_time"]), trace.times
    weight = (1 / batch_size - 1 / measured) / (1 - 1 / measured)

    def between(alone: tuple[float, ...], together: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(weight * one + (1 - weight) * many for one, many in zip(alone, together, strict=True))

    plain = weight * single.plain + (1 - weight) * batched.plain
    times = Costs(between(single.stages, batched.stages), between(single.heads, batched.heads), plain, batched.unit)
    return trace.cached(("timed", times), lambda: replace(trace, times=times))
