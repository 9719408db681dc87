"""A network in int8, with steps that are fixed in advance, so that no sample's answer depends on its batch."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from layerlens.engine import Feed
from layerlens.export.graphs import Builder, Network, attributes_of
from layerlens.export.ranges import Range, measure_ranges
from layerlens.export.rewriting import balanced, balancing_divisors, is_convolution, pools_as_convolutions
from layerlens.export.rounding import Rounded, round_layer

# A narrower matrix product gains nothing from int8.
LEAST_WIDTH = 16
JOINS = ("Add", "Concat")


class Quantiser:
    """Measures `network` on `feeds` once. `layers` are then the nodes that can run in int8, by their outputs."""

    def __init__(self, network: Network, feeds: Sequence[Feed]) -> None:
        network = pools_as_convolutions(network)
        convolutions = [node for node in network.nodes if is_convolution(network, node)]
        products = [node for node in network.nodes if _is_product(network, node)]
        maps = [name for node in convolutions for name in (node.input[0], _activated(network, node))]
        reached = set(maps)
        for node in network.nodes:
            if node.op_type in (*JOINS, "MaxPool") and reached.issuperset(node.input):
                maps.append(_activated(network, node))
                reached.add(maps[-1])
        axes = dict.fromkeys(maps, 1)
        axes |= {node.input[0]: -1 for node in products if node.input[0] not in axes}
        products = [node for node in products if axes[node.input[0]] == -1]
        self.network, self.ranges = balanced(network, measure_ranges(network, axes, feeds)) if axes else (network, {})
        self.layers = [node.output[0] for node in (*convolutions, *products)]
        self._divisors: dict[str, np.ndarray] = {}
        for source in dict.fromkeys(node.input[0] for node in products):
            sharing = np.vstack([_matrix(network, node) for node in products if node.input[0] == source])
            self._divisors[source] = balancing_divisors(self.ranges[source].reach, np.abs(sharing).max(axis=0))
            self.ranges[source] = self.ranges[source].divided(self._divisors[source])
        self._rounded = {node.output[0]: self._round(node) for node in (*convolutions, *products)}
        self.ranges = {name: replace(seen, covariance=None) for name, seen in self.ranges.items()}

    def _round(self, node: NodeProto) -> Rounded:
        source, weight = node.input[0], self.network.constants[node.input[1]]
        if source in self._divisors:
            weight = _matrix(self.network, node) * self._divisors[source]
        bias = np.broadcast_to(_bias_of(self.network, node)[0].ravel(), len(weight))
        return round_layer(weight, bias, self.ranges[source])

    def __call__(self, layers: Collection[str]) -> Network:
        """With these layers in int8, and the others in float."""
        writer = _Writer(self.network, self.ranges, self._divisors, {name: self._rounded[name] for name in layers})
        for node in self.network.nodes:
            writer.write(node)
        written = replace(
            self.network,
            nodes=writer.builder.nodes,
            constants=self.network.constants | writer.builder.constants,
            types=writer.types,
            shapes=writer.shapes,
        )
        return written.with_exits(written.logits)


def _is_product(network: Network, node: NodeProto) -> bool:
    """With a constant matrix. Those that give an exit's logits stay in float."""
    if node.op_type not in ("MatMul", "Gemm") or node.output[0] in network.logits.values():
        return False
    if not network.constants.keys() >= set(node.input[1:]) or node.input[0] not in network.shapes:
        return False
    weight, options = network.constants[node.input[1]], attributes_of(node)
    is_plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
    return is_plain and weight.ndim == 2 and weight.dtype == np.float32 and min(weight.shape) >= LEAST_WIDTH


def _activated(network: Network, node: NodeProto) -> str:
    """The node's output, or that of a ReLU on it. A grid that starts at 0 does a ReLU's work."""
    relu = network.only_reader(node.output[0], "Relu")
    if (clip := network.only_reader(node.output[0], "Clip")) and len(clip.input) > 1:
        relu = clip if network.constants.get(clip.input[1]) == 0 else None
    return (relu or node).output[0]


def _matrix(network: Network, product: NodeProto) -> np.ndarray:
    """With a row per output."""
    weight = network.constants[product.input[1]]
    return weight if attributes_of(product).get("transB") else weight.T


def _bias_of(network: Network, layer: NodeProto) -> tuple[np.ndarray, str]:
    """What is added to each of a layer's outputs, and the name of the sum."""
    if len(layer.input) > 2:
        return network.constants[layer.input[2]], layer.output[0]
    total = network.only_reader(layer.output[0], "Add") if layer.op_type == "MatMul" else None
    if total and total.input[1] in network.constants and network.constants[total.input[1]].ndim == 1:
        return network.constants[total.input[1]], total.output[0]
    return np.zeros(1, np.float32), layer.output[0]


class _Coded(NamedTuple):
    """A uint8 tensor, and its grid."""

    name: str
    step: np.float32
    zero: np.uint8


class _Writer:
    """Writes nodes between QuantizeLinear and DequantizeLinear, which an engine merges into its int8 kernels.

    Each reader decodes for itself, so what passes from one stage to the next is the uint8 tensor.
    """

    def __init__(
        self, network: Network, ranges: dict[str, Range], divisors: dict[str, np.ndarray], layers: dict[str, Rounded]
    ) -> None:
        self.network, self.ranges, self.divisors, self.layers = network, ranges, divisors, layers
        self.builder = Builder("int8.")
        self.types, self.shapes = dict(network.types), dict(network.shapes)
        self.coded: dict[str, _Coded] = {}
        # The tensors that exist in uint8 alone.
        self.only_coded: set[str] = set()
        # The sums that were written along with their products.
        self.absorbed: set[str] = set()

    def write(self, node: NodeProto) -> None:
        made = node.output[0]
        if made in self.only_coded or made in self.absorbed:
            return
        if made in self.layers:
            self._layer(node, self.layers[made])
        elif node.op_type in JOINS and self.only_coded.issuperset(node.input):
            self._coded_result(node, *map(self._as_float, node.input))
        elif node.op_type == "MaxPool" and node.input[0] in self.only_coded and len(node.output) == 1:
            self._coded_result(node, self._as_float(node.input[0]), like=self.coded[node.input[0]])
        else:
            self.builder.several(node.op_type, node.output, *map(self._as_float, node.input))
            self.builder.nodes[-1].attribute.extend(node.attribute)

    def _as_float(self, name: str) -> str:
        return self.builder("DequantizeLinear", *self.coded[name]) if name in self.only_coded else name

    def _code(self, name: str, values: str, step: np.float32, zero: np.uint8) -> None:
        self.coded[name] = _Coded(coded := self.builder("QuantizeLinear", values, step, zero), step, zero)
        self.types[coded] = TensorProto.UINT8
        if name in self.shapes:
            self.shapes[coded] = self.shapes[name]

    def _coded_result(self, node: NodeProto, *inputs: str, like: _Coded | None = None) -> None:
        name = node.output[0] if like else _activated(self.network, node)
        step, zero = like[1:] if like else self.ranges[name].grid()
        self._code(name, self.builder(node.op_type, *inputs, **attributes_of(node)), step, zero)
        self.only_coded.add(name)

    def _decoded(self, levels: np.ndarray, steps: np.ndarray, axis: int = 0) -> str:
        return self.builder("DequantizeLinear", levels, steps, np.zeros(len(steps), levels.dtype), axis=axis)

    def _layer(self, node: NodeProto, rounded: Rounded) -> None:
        source, add = node.input[0], self.builder
        if source not in self.coded:
            values = self._as_float(source)
            values = add("Mul", values, 1 / self.divisors[source]) if source in self.divisors else values
            self._code(source, values, *self.ranges[source].grid())
        inputs, made = add("DequantizeLinear", *self.coded[source]), _bias_of(self.network, node)[1]
        self.absorbed.add(made)
        if node.op_type != "Conv" and len(self.shapes[source]) != 2:
            weight = self._decoded(np.ascontiguousarray(rounded.levels.T), rounded.steps, axis=1)
            add("Add", add("MatMul", inputs, weight), rounded.bias, into=made)
            return
        bias_steps = rounded.steps * self.coded[source].step
        bias = self._decoded(np.rint(rounded.bias / bias_steps).astype(np.int32), bias_steps)
        weight = self._decoded(rounded.levels, rounded.steps)
        if node.op_type == "Conv":
            self._coded_result(node, inputs, weight, bias)
        else:
            add("Gemm", inputs, weight, bias, transB=1, into=made)
