"""Seconds per sample on ONNX Runtime, for each stage and for each exit with its gate."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np
from onnx import ValueInfoProto, helper

from layerlens.analysis.costs import Costs
from layerlens.analysis.gate import FEATURES
from layerlens.engine import Feed, count_of, open_session
from layerlens.export.composing import staying_rows
from layerlens.export.gates import extended, leaves, read_logits
from layerlens.export.graphs import Builder, Network, as_model
from layerlens.export.stages import Live, Stage, cut, pack, survivors, unpack
from layerlens.planning.policy import Gate

LEAST_ROUNDS, MOST_ROUNDS, SECONDS = 5, 100, 0.1
# Noise can make an exit seem free. It takes at least this share of its stage.
LEAST_HEAD = 0.02


def median_seconds(call: Callable[[], object], least_rounds: int = LEAST_ROUNDS) -> float:
    """After a call that prepares the kernels."""
    call()
    rounds: list[float] = []
    while len(rounds) < least_rounds or (len(rounds) < MOST_ROUNDS and sum(rounds) < SECONDS):
        started = perf_counter()
        call()
        rounds.append(perf_counter() - started)
    return float(np.median(rounds))


def time_stages(network: Network, feed: Feed) -> Costs:
    """A stage is timed up to its live tensors, and an exit from those to the rows that stay.

    One stage is in memory at a time.
    """
    count, stages, heads = count_of(feed), [], []
    before, values = [Live(name, 0) for name in feed], feed
    for stage in cut(network):
        given = {each.name: values[each.name] for each in before}
        body, made = _body(network, stage, before, given)
        plain, with_exit = (median_seconds(call) / count for call in (body, _exit(network, stage, before, given)))
        # The last exit is the model's own end.
        stages.append(plain if stage.live else with_exit)
        heads.append(max(with_exit - plain, LEAST_HEAD * with_exit) if stage.live else 0.0)
        before, values = stage.live, given | made
    return Costs(tuple(stages), tuple(heads), sum(stages), "seconds")


def _body(network: Network, stage: Stage, before: list[Live], given: Feed) -> tuple[Callable[[], object], Feed]:
    add = Builder("timed/")
    names = unpack(add, before, {name: name for name in given})
    new = [each for each in stage.live if each.name not in given]
    if not new:
        return lambda: None, {}
    add.copy(network.needed_for([each.name for each in new], given), network.constants, names)
    call = _call(add, given, list(pack(add, new, names).values()))
    return call, dict(zip((each.name for each in new), call(), strict=True))


def _exit(network: Network, stage: Stage, before: list[Live], given: Feed) -> Callable[[], object]:
    """The stage with its exit, and a gate that keeps every sample."""
    add = Builder("timed/")
    names = unpack(add, before, {name: name for name in given})
    add.copy(stage.nodes, network.constants, names)
    now = read_logits(add, names[stage.logits])
    leaving = leaves(add, Gate(stage.layer, "", np.inf, (1.0,) * len(FEATURES)), now, extended(add, None, now))
    rows = staying_rows(add, leaving, add.constant(False))
    kept = survivors(add, stage.live, pack(add, stage.live, names), rows)
    return _call(add, given, [rows, *(name for name in kept.values() if name not in given)])


def _call(add: Builder, given: Feed, outputs: list[str]) -> Callable[[], list[np.ndarray]]:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in given.items()
    ]
    model = as_model(add.graph(inputs, [ValueInfoProto(name=name) for name in outputs]))
    return partial(open_session(model.SerializeToString()).run, None, given)
