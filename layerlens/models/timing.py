"""Measured seconds per sample for each stage and exit."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np
from torch import Tensor, nn

from layerlens.analysis.inputs import UNLABELLED
from layerlens.analysis.softmax import read_softmax
from layerlens.devices import synchronise
from layerlens.models.entry import Tap
from layerlens.models.exits import Exit
from layerlens.models.signature import Inputs
from layerlens.models.staged import StagedModel

MIN_PASSES, MAX_PASSES, SECONDS = 5, 25, 1.5


def time_exits(
    model: StagedModel, taps: Sequence[Tap], exits: Sequence[Exit], inputs: Inputs
) -> tuple[np.ndarray, np.ndarray]:
    """The seconds of the stage before each tap, and of its exit. The last tap may have no exit."""
    # A tap on a bare layer keeps it from merging with what follows. Only that exit should pay for this.
    free = [at for at, tap in enumerate(taps) if at == len(taps) - 1 or not _is_bare(model, tap)]
    variants = [(model.at(taps), exits)]
    if len(free) < len(taps):
        variants.append((model.at([taps[at] for at in free]), [exits[at] for at in free if at < len(exits)]))
    passes: list[list[np.ndarray]] = [[] for _ in variants]
    started = perf_counter()
    while len(passes[0]) <= MIN_PASSES or (len(passes[0]) <= MAX_PASSES and perf_counter() - started < SECONDS):
        for (variant, its_exits), timed in zip(variants, passes, strict=True):
            timed.append(_one_pass(variant, its_exits, inputs))
    # The first pass prepares the kernels.
    medians = [np.median(timed[1:], axis=0) / len(inputs[0]) for timed in passes]
    (stages, heads), merged_stages = medians[0], medians[-1][0]
    for first, last, merged in zip([0, *np.add(free, 1)], free, merged_stages, strict=False):
        extra = np.clip(stages[first : last + 1].sum() - merged, 0, stages[last]) if first < last else 0
        stages[last] -= extra
        heads[first:last] += extra
    return stages, heads


def _is_bare(model: StagedModel, tap: Tap) -> bool:
    return not tap.before and isinstance(model.entry.get_submodule(tap.module), nn.Conv2d | nn.BatchNorm2d)


def _one_pass(model: StagedModel, exits: Sequence[Exit], inputs: Inputs) -> np.ndarray:
    """Of shape (stage or exit, taps)."""

    def clock() -> float:
        synchronise(model.device)
        return perf_counter()

    def take_exit(position: int, tapped: Tensor) -> None:
        """Also the routing that the runtime does there: reading the softmax, and regrouping half of the batch."""
        logits = exits[position](tapped, keep).cpu().numpy()
        read_softmax(logits, np.full(len(logits), UNLABELLED))
        tapped[: len(tapped) // 2].clone()

    keep, stages = model.signature.real_tokens(inputs), model.stages(inputs)
    with model.running():
        live = model.start(tuple(tensor.clone() for tensor in inputs))
        marks = [clock()]
        for position, stage in enumerate(stages):
            live = stage.body(*live)
            marks.append(clock())
            tapped = stage.branch(*live)
            if position < len(exits):
                take_exit(position, tapped)
            marks.append(clock())
    return np.diff(marks).reshape(-1, 2).T
