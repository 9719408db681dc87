"""Joins stages and gates into one graph. After each gate, an `If` holds all the rest, for the samples that stay."""

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from layerlens.export.gates import History, Reading, extended, leaves, read_logits, reads_history
from layerlens.export.graphs import BATCH, Builder, Network, as_model
from layerlens.export.stages import Names, Stage, cut, pack, survivors, unpack
from layerlens.planning.policy import Gate
from layerlens.runtime.onnx_file import AUDIT, OUTPUTS

# Inside the graph, a sample's outputs are one row of floats. The first three are the policy's answer.
IS_THE_POLICYS = np.arange(len(OUTPUTS)) < 3


def compose(network: Network, gates: Sequence[Gate]) -> ModelProto:
    """The network's last exit is the full model's. Audited samples reach it, even if the gates end before it."""
    network = network.with_exits(sorted({*(gate.layer for gate in gates), max(network.logits)}))
    add = Builder("stage0/")
    # An input that has an initializer is optional.
    add.constants[AUDIT] = np.zeros(1, bool)
    batch = add("Shape", network.input_names[0], end=1)
    audited = add("Unsqueeze", add("Expand", AUDIT, batch), [1])
    names = {name: name for name in network.input_names}
    answers = _from_stage(add, network, cut(network), gates, names, None, audited)
    outputs = []
    for column, (name, dtype) in enumerate(OUTPUTS.items()):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        if kind == TensorProto.FLOAT:
            add("Gather", answers, column, axis=1, into=name)
        else:
            add("Cast", add("Gather", answers, column, axis=1), to=kind, into=name)
        outputs.append(helper.make_tensor_value_info(name, kind, [BATCH]))
    audit_input = helper.make_tensor_value_info(AUDIT, TensorProto.BOOL, ["one_or_batch"])
    return as_model(add.graph([*network.inputs, audit_input], outputs))


def whole_model(network: Network, layer: int | None = None) -> bytes:
    """With no exits but the one at `layer`, or the last."""
    layer = max(network.logits) if layer is None else layer
    return compose(network.with_exits([layer]), [Gate(layer, "")]).SerializeToString()


def _from_stage(
    add: Builder,
    network: Network,
    stages: Sequence[Stage],
    gates: Sequence[Gate],
    names: Names,
    history: History | None,
    audited: str,
) -> str:
    """Writes the first of `stages`, and the others inside it. Returns the samples' rows of outputs."""
    stage = stages[0]
    add.copy(stage.nodes, network.constants, names)
    now = read_logits(add, names[stage.logits])
    if len(stages) == 1:
        return add("Concat", *now[:2], _constant_columns(add, now, [stage.layer]), *now[:2], axis=1)
    own = add("Concat", *now[:2], _constant_columns(add, now, [stage.layer, -1, np.nan]), axis=1)
    leaving = leaves(add, gates[0], now, history)
    rows = staying_rows(add, leaving, audited)
    # Gathered out here, since ONNX Runtime aborts if a branch reads a decoded tensor that has only been reshaped.
    kept = survivors(add, stage.live, pack(add, stage.live, names), rows)

    rest = Builder(f"stage{stage.layer + 1}/")
    carried = None
    if any(map(reads_history, gates[1:])):
        seen = extended(rest, history, now)
        carried = History(rest("Gather", seen.predictions, rows), rest("Gather", seen.confidences, rows), seen.exits)
    names = unpack(rest, stage.live, kept)
    deeper = _from_stage(rest, network, stages[1:], gates[1:], names, carried, rest("Gather", audited, rows))
    merged = rest("ScatterND", own, rest("Unsqueeze", rows, [1]), deeper)
    # An audited sample keeps the answer of the exit that it would have taken.
    merged = rest("Where", rest("And", leaving, IS_THE_POLICYS), own, merged)
    done = Builder(f"done{stage.layer}/")
    any_stay = add("Cast", add("Size", rows), to=TensorProto.BOOL)
    return add("If", any_stay, then_branch=_branch(rest, merged), else_branch=_branch(done, done("Identity", own)))


def staying_rows(add: Builder, leaving: str, audited: str) -> str:
    return add("Gather", add("NonZero", add("Or", add("Not", leaving), audited)), 0)


def _constant_columns(add: Builder, now: Reading, values: Sequence[float]) -> str:
    return add("Add", add("Mul", now.prediction, 0.0), np.array(values, float))


def _branch(builder: Builder, answers: str) -> GraphProto:
    output: ValueInfoProto = helper.make_tensor_value_info(answers, TensorProto.FLOAT, [None, len(OUTPUTS)])
    return builder.graph([], [output])
