"""The few pictures or texts that a run keeps: those of the samples that its tables and pages show."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from layerlens.data.previews import previews_of
from layerlens.data.source import Source
from layerlens.tables.samples import worth_showing
from layerlens.trace import Trace


def with_previews(trace: Trace, sources: Sequence[Source]) -> Trace:
    """`sources` hold the trace's samples, under the same ids."""
    if sources[0].kind not in ("images", "text"):
        return trace
    ids = trace.ids[worth_showing(trace)]
    previews: dict[str, bytes | str] = {}
    for source in sources:
        picked = source.subset(np.flatnonzero(pd.Index(source.ids).isin(ids)))
        previews.update(zip(picked.ids, previews_of(picked), strict=True))
    field: dict = {"thumbnails" if sources[0].kind == "images" else "excerpts": previews.copy}
    return replace(trace, **field)
