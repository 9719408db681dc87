"""Measured seconds per sample for each stage and exit. An exit's time includes its gate's and its queue's."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np

from layerlens.analysis.gate import CONFIDENCE_WEIGHTS, gate_features, gate_score
from layerlens.devices import synchronise
from layerlens.models.cohorts import Cohort, Queue
from layerlens.models.entry import Tap
from layerlens.models.exits import Exit
from layerlens.models.history import ExitReadings, with_readings
from layerlens.models.signature import Inputs
from layerlens.models.staged import StagedModel

MIN_PASSES, MAX_PASSES, SECONDS = 5, 25, 1.5


def time_exits(
    model: StagedModel, taps: Sequence[Tap], exits: Sequence[Exit], inputs: Inputs
) -> tuple[np.ndarray, np.ndarray]:
    """The seconds of the stage before each tap, and of its exit. The last tap may have no exit."""
    # A tap on a bare layer keeps it from merging with what follows. Only that exit should pay for this.
    free = [at for at, tap in enumerate(taps) if at == len(taps) - 1 or not model.entry.is_bare(tap)]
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


def _one_pass(model: StagedModel, exits: Sequence[Exit], inputs: Inputs) -> np.ndarray:
    """Of shape (stage or exit, taps)."""

    def clock() -> float:
        synchronise(model.device)
        return perf_counter()

    signature, stages, count = model.signature, model.stages(inputs), len(inputs[0])
    mixes_lengths = model.mixes_lengths(stages)
    live = model.start(tuple(tensor.clone() for tensor in inputs))
    cohort = Cohort(np.arange(count), signature.lengths(inputs), live, signature.real_tokens(inputs), {})
    staying = np.random.default_rng(0).permutation(count) % 2 == 0
    marks = [clock()]
    for position, stage in enumerate(stages):
        with model.running():
            live = stage.body(*cohort.live)
            marks.append(clock())
            tapped, history = stage.branch(*live), cohort.history
            if position < len(exits):
                history = with_readings(history, exits[position](tapped, cohort.keep).cpu().numpy())
        cohort = replace(cohort, live=live, history=history)
        if position < len(stages) - 1 and None not in stage.roles:
            _route(cohort, staying, Queue(stage.roles, stage.pads if mixes_lengths else None))
        marks.append(clock())
    return np.diff(marks).reshape(-1, 2).T


def _route(cohort: Cohort, staying: np.ndarray, queue: Queue) -> None:
    """What the runtime does at a gate: it scores the batch, and regroups the samples that stay."""
    gate_score(CONFIDENCE_WEIGHTS, gate_features(ExitReadings.of(cohort.history)))
    queue.add(cohort, staying)
    queue.take(len(cohort))
