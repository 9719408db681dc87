"""ONNX graphs as plain lists of nodes and NumPy constants, and building them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

OPSET, IR_VERSION = 20, 9
BATCH = "batch"

# Each size is a number, or the name of one that is free.
Shape = tuple[int | str, ...]


@dataclass(frozen=True)
class Network:
    """A model with no gates yet. `logits` has the tensor of each exit, by its layer, and `nodes` are in running order.

    `types` and `shapes` describe the tensors.
    """

    inputs: list[ValueInfoProto]
    nodes: list[NodeProto]
    constants: dict[str, np.ndarray]
    logits: dict[int, str]
    types: dict[str, int]
    shapes: dict[str, Shape]

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self.inputs]

    @cached_property
    def makers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output}

    @cached_property
    def readers(self) -> dict[str, list[NodeProto]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                readers[name].append(node)
        return readers

    def only_reader(self, name: str, *operators: str) -> NodeProto | None:
        """The one node that reads a tensor, if it is one of these operators."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and readers[0].op_type in operators else None

    def needed_for(self, wanted: Iterable[str], given: Collection[str] = ()) -> list[NodeProto]:
        """The nodes that compute `wanted` from the inputs and the `given` tensors."""
        missing, needed = set(wanted).difference(given), []
        for node in reversed(self.nodes):
            if missing.intersection(node.output):
                needed.append(node)
                missing.update(name for name in reads(node) if name not in given)
        return needed[::-1]

    def with_exits(self, layers: Iterable[int]) -> "Network":
        logits = {layer: self.logits[layer] for layer in layers}
        return replace(self, nodes=self.needed_for(logits.values()), logits=logits)

    def declared(self, name: str) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, self.types[name], self.shapes.get(name))

    def serialised(self) -> bytes:
        """As a model that returns the logits of every exit."""
        builder = Builder()
        builder.copy(self.nodes, self.constants)
        return as_model(builder.graph(self.inputs, map(self.declared, self.logits.values()))).SerializeToString()


class Builder:
    """Collects the nodes of one graph. Calling it adds a node, and returns the name of its output.

    An input that is no name becomes a constant. New names start with `scope`, which keeps nested graphs apart.
    """

    def __init__(self, scope: str = "") -> None:
        self.scope = scope
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}

    def __call__(self, operator: str, *inputs: Any, into: str | None = None, **attributes: Any) -> str:
        return self.several(operator, [into or f"{self.scope}{operator}.{len(self.nodes)}"], *inputs, **attributes)[0]

    def several(self, operator: str, outputs: Sequence[str], *inputs: Any, **attributes: Any) -> Sequence[str]:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, outputs, name=outputs[0], **attributes))
        return outputs

    def constant(self, value: Any) -> str:
        name, array = f"{self.scope}constant.{len(self.constants)}", np.asarray(value)
        self.constants[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def copy(
        self, nodes: Iterable[NodeProto], constants: dict[str, np.ndarray], names: dict[str, str] | None = None
    ) -> None:
        """Add `nodes`, and the constants that they read. `names` has the new name of each tensor, and is updated."""
        names = {} if names is None else names
        for node in nodes:
            for name in reads(node):
                if name in constants:
                    names[name] = self.scope + name
                    self.constants[names[name]] = constants[name]
            self.nodes.append(_renamed(node, names, self.scope))

    def graph(self, inputs: Iterable[ValueInfoProto], outputs: Iterable[ValueInfoProto]) -> onnx.GraphProto:
        tensors = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        return helper.make_graph(self.nodes, f"{self.scope}graph", list(inputs), list(outputs), tensors)


def _renamed(node: NodeProto, names: dict[str, str], scope: str) -> NodeProto:
    names.update({name: scope + name for name in node.output if name})
    copy = helper.make_node(
        node.op_type,
        [names.get(name, name) for name in node.input],
        [names.get(name, name) for name in node.output],
        name=scope + node.name,
    )
    copy.attribute.extend(node.attribute)
    return copy


def reads(node: NodeProto) -> list[str]:
    """An optional input that is left out has an empty name."""
    return [name for name in node.input if name]


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def as_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="layerlens")
