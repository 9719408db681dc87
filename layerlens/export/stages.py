"""Cuts an ONNX network at its exits, and hands the samples that stay from one stage to the next."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from layerlens.export.graphs import BATCH, Builder, Network, attributes_of, reads

CHANNELS_LAST, CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]

# The name that each of a network's tensors has in the graph that is being written.
Names = dict[str, str]


@dataclass(frozen=True)
class Live:
    """A tensor that later stages need. It has a row per sample along `axis`, or it is a list of `sizes`.

    `sizes` marks those that count the samples. With neither, the batch cannot be divided here.
    """

    name: str
    axis: int | None = None
    sizes: tuple[bool, ...] | None = None
    # The engine keeps uint8 maps with their channels last. Handed on like that, they are never transposed.
    is_map: bool = False


@dataclass(frozen=True)
class Stage:
    """`nodes` lead from the stage before to the `logits` of the exit at `layer`, and to the `live` tensors."""

    layer: int
    nodes: list[NodeProto]
    logits: str
    live: list[Live]

    @property
    def is_divisible(self) -> bool:
        return all(each.axis is not None or each.sizes is not None for each in self.live)


def cut(network: Network) -> list[Stage]:
    """One stage per exit. What depends only on sizes, such as a target shape, is made again in each."""
    handed = _from_samples(network)
    made, nodes_of = set(network.input_names), []
    for logits in network.logits.values():
        nodes_of.append(network.needed_for([logits], made))
        made |= handed & _outputs(nodes_of[-1])
    stages, wanted = [], set[str]()
    for (layer, logits), nodes in reversed(list(zip(network.logits.items(), nodes_of, strict=True))):
        stages.append(Stage(layer, nodes, logits, [_live(network, name) for name in sorted(wanted)]))
        wanted |= handed & {logits, *(name for node in nodes for name in reads(node))}
        wanted -= _outputs(nodes)
    return stages[::-1]


def _outputs(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output}


def _from_samples(network: Network) -> set[str]:
    """The tensors that depend on the inputs' values, and the shapes of those."""
    values, shapes = set(network.input_names), set[str]()
    for node in network.nodes:
        if values.intersection(node.input):
            (shapes if node.op_type == "Shape" else values).update(node.output)
    return values | shapes


def _live(network: Network, name: str) -> Live:
    maker = network.makers.get(name)
    if maker and maker.op_type == "Shape":
        options, shape = attributes_of(maker), network.shapes.get(maker.input[0], ())
        sizes = tuple(size == BATCH for size in shape[options.get("start") : options.get("end")])
        return Live(name, sizes=sizes if shape.count(BATCH) == 1 else None)
    shape = network.shapes.get(name, ())
    if shape.count(BATCH) != 1:
        return Live(name)
    is_map = len(shape) == 4 and shape[0] == BATCH and network.types[name] == TensorProto.UINT8
    return Live(name, shape.index(BATCH), is_map=is_map)


def pack(builder: Builder, live: Iterable[Live], names: Names) -> Names:
    """The live tensors, as they pass between graphs."""
    return {
        each.name: builder("Transpose", names[each.name], perm=CHANNELS_LAST) if each.is_map else names[each.name]
        for each in live
    }


def unpack(builder: Builder, live: Iterable[Live], packed: Names) -> Names:
    return {
        each.name: builder("Transpose", packed[each.name], perm=CHANNELS_FIRST) if each.is_map else packed[each.name]
        for each in live
    }


def survivors(builder: Builder, live: Iterable[Live], packed: Names, rows: str) -> Names:
    """The packed tensors, for these rows alone."""
    kept = dict(packed)
    for each in live:
        if each.sizes is None:
            kept[each.name] = builder("Gather", packed[each.name], rows, axis=each.axis)
        elif any(each.sizes):
            kept[each.name] = builder("Where", np.array(each.sizes), builder("Shape", rows), packed[each.name])
    return kept
