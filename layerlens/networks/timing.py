"""Measured seconds per sample for each stage and head."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor

from layerlens.analysis.costs import Costs
from layerlens.networks.backbone import Backbone
from layerlens.networks.devices import synchronise
from layerlens.networks.entry import Inputs

MIN_PASSES, MAX_PASSES, SECONDS = 3, 25, 1.0


def time_stages(
    backbone: Backbone, inputs: Inputs, heads: Sequence[Callable[[Tensor], Any]], reaches_end: bool
) -> Costs | None:
    """The median over a few passes. Each of `heads` takes its tapped tensor. None for an uncut model."""
    if not backbone.stages:
        return None

    def clock() -> float:
        synchronise(backbone.device)
        return perf_counter()

    def one_pass() -> np.ndarray:
        live, marks = backbone.start(tuple(tensor.clone() for tensor in inputs)), [clock()]
        for stage, head in zip(backbone.stages, [*heads, id], strict=True):
            live = stage.body(*live)
            marks.append(clock())
            head(stage.branch(*live))
            marks.append(clock())
        return np.diff(marks).reshape(-1, 2)

    with backbone.running():
        one_pass()
        deadline = clock() + SECONDS
        passes = [one_pass()]
        while len(passes) < MIN_PASSES or (len(passes) < MAX_PASSES and clock() < deadline):
            passes.append(one_pass())
    (*stages, tail), (*own, classifier) = (np.median(passes, axis=0) / len(inputs[0])).T.tolist()
    plain = sum(stages) + (own[-1] if reaches_end else tail + classifier)
    return Costs(tuple(stages), tuple(own), plain, "seconds")
