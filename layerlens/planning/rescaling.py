"""A trace that was calibrated on `cal` has seen the samples that would certify it. For temperatures, that is undone.

Temperatures fitted on top of others replace them, so fitting again on the choosing samples leaves no mark of the rest.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from layerlens.analysis.calibrators import UNFITTED
from layerlens.errors import NotApplicable
from layerlens.trace import Trace
from layerlens.trace.folder.logits import Block


def refitted_temperatures(trace: Trace, choosing: np.ndarray) -> tuple[float, ...]:
    """Of a trace that `is_fitted_on_cal`, on the rows that choose."""
    *earlier, last = trace.provenance["transforms"]
    only_scaled = last == "scaled" and set(earlier) <= set(UNFITTED)
    if not (only_scaled and trace.blocks and trace.has_answer[choosing].any()):
        raise NotApplicable(
            "These logits come from a calibrator that was fitted on `cal`, so those samples cannot certify a policy "
            "for them. Plan on the trace before it was calibrated: a policy calibrates its own gates."
        )
    return tuple(
        float(fit.temperature) for fit in trace.subset(np.isin(np.arange(len(trace)), choosing)).temperatures()
    )


def rescaled(trace: Trace, temperatures: tuple[float, ...]) -> Trace:
    """Each layer divided by its temperature, if there are any."""
    if not temperatures:
        return trace
    trace.require_logits()
    divisors = np.array(temperatures, np.float32)[:, None, None]

    def read(block: Block) -> np.ndarray:
        return block.read() / divisors

    blocks = tuple(replace(block, read=partial(read, block)) for block in trace.blocks)
    return trace.cached(("rescaled", temperatures), lambda: replace(trace, blocks=blocks, known_readings=None))
