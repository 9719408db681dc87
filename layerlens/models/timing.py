"""Measured seconds per sample for each stage and head."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor, nn

from layerlens.analysis.costs import Costs
from layerlens.devices import synchronise
from layerlens.models.backbone import Backbone
from layerlens.models.entry import Inputs
from layerlens.models.tapped import TappedModel

MIN_PASSES, MAX_PASSES, SECONDS = 5, 25, 1.5

Head = Callable[[Tensor], Any]


def time_stages(tapped: TappedModel, backbone: Backbone, inputs: Inputs, heads: Sequence[Head]) -> Costs | None:
    """The medians over a few passes. Each of `heads` takes its tapped tensor. None for an uncut model."""
    if not backbone.stages:
        return None
    taps, heads = backbone.taps, [*heads, id]
    # A tap on a bare layer keeps it from merging with what follows. Only that exit should pay for this.
    free = [at for at, tap in enumerate(taps) if at >= len(taps) - 2 or tap.before or not _is_bare(tapped, tap.module)]
    variants = [(backbone, heads)]
    if len(free) < len(taps):
        merged = Backbone(tapped.entry, [taps[at] for at in free], tapped.example, backbone.dtype)
        variants.append((merged, [heads[at] for at in free]))
    (stages, own), *others = _median_passes(variants, inputs) / np.array(len(inputs[0]))
    for merged_stages, _ in others:
        for first, last, merged_time in zip([0, *np.add(free, 1)], free, merged_stages, strict=False):
            if (extra := stages[first : last + 1].sum() - merged_time) > 0 and first < last:
                extra = min(extra, stages[last])
                stages[last] -= extra
                own[first:last] += extra
    plain = stages[:-1].sum() + (own[-2] if tapped.reaches_end else stages[-1] + own[-1])
    return Costs(tuple(stages[:-1].tolist()), tuple(own[:-1].tolist()), float(plain), "seconds")


def _is_bare(tapped: TappedModel, module: str) -> bool:
    return isinstance(tapped.entry.get_submodule(module), nn.Conv2d | nn.BatchNorm2d)


def _median_passes(variants: list[tuple[Backbone, list[Head]]], inputs: Inputs) -> np.ndarray:
    """Seconds of shape (variants, body or head, stages), padded with zeros. The variants take turns."""
    seconds = np.zeros((1 + MAX_PASSES, len(variants), 2, len(variants[0][1])))
    for count, of_pass in enumerate(seconds):
        for (backbone, heads), out in zip(variants, of_pass, strict=True):
            out[:, : len(backbone.stages)] = _one_pass(backbone, heads, inputs)
        if count >= MIN_PASSES and seconds[1:].sum() > SECONDS * len(variants):
            break
    return np.median(seconds[1 : count + 1], axis=0)


def _one_pass(backbone: Backbone, heads: Sequence[Head], inputs: Inputs) -> np.ndarray:
    def clock() -> float:
        synchronise(backbone.device)
        return perf_counter()

    with backbone.running():
        live, marks = backbone.start(tuple(tensor.clone() for tensor in inputs)), [clock()]
        for stage, head in zip(backbone.stages, heads, strict=False):
            live = stage.body(*live)
            marks.append(clock())
            head(stage.branch(*live))
            marks.append(clock())
    return np.diff(marks).reshape(-1, 2).T
