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

# Processors without VNNI add two products of an activation and a weight in 16 bits: 2 x 255 x 64 just fits.
WEIGHT_LEVELS = 64
BIAS_LEVELS = 1 << 29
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

    def __call__(self, layers: Collection[str]) -> Network:
        """With these layers in int8, and the others in float."""
        writer = _Writer(self.network, self.ranges, set(layers))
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


def _rounded(weight: np.ndarray, least: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
    """For weights with a row per output: their levels, and each row's step. The levels reach at least to `least`."""
    rows = weight.reshape(len(weight), -1)
    reach = np.abs(rows).max(axis=1)
    steps = np.maximum(reach, np.maximum(least, np.float32(1e-30))) / np.float32(WEIGHT_LEVELS)
    # Neighbouring pixels are alike, so a kernel's rounding errors should cancel. Those nearest to a tie give way.
    exact = (rows / steps[:, None]).reshape(*weight.shape[:2], -1)
    levels = np.rint(exact)
    if exact.shape[2] > 1:
        excess = np.rint((levels - exact).sum(axis=2, keepdims=True))
        rank = ((exact - levels) * np.sign(excess)).argsort(axis=2).argsort(axis=2)
        levels = (levels - np.sign(excess) * (rank < np.abs(excess))).clip(-WEIGHT_LEVELS, WEIGHT_LEVELS)
    return levels.astype(np.int8).reshape(weight.shape), steps


def _drift(weight: np.ndarray, levels: np.ndarray, steps: np.ndarray, seen: Range, step: np.float32) -> np.ndarray:
    """What rounding adds to each output on average: that of the weights, and of input channels too faint to show."""
    outputs, inputs = weight.shape[:2]

    def mean_output(weights: np.ndarray, means: np.ndarray) -> np.ndarray:
        by_group = means.reshape(-1, 1, inputs)
        return (weights.reshape(len(by_group), outputs // len(by_group), inputs, -1).sum(axis=3) * by_group).sum(axis=2)

    shown = np.where(seen.reach < step / 2, 0, seen.mean)
    return mean_output(levels.astype(np.float32), shown).ravel() * steps - mean_output(weight, seen.mean).ravel()


class _Coded(NamedTuple):
    """A uint8 tensor, and its grid."""

    name: str
    step: np.float32
    zero: np.uint8


class _Writer:
    """Writes nodes between QuantizeLinear and DequantizeLinear, which an engine merges into its int8 kernels.

    Each reader decodes for itself, so what passes from one stage to the next is the uint8 tensor.
    """

    def __init__(self, network: Network, ranges: dict[str, Range], layers: set[str]) -> None:
        self.network, self.ranges, self.layers, self.builder = network, ranges, layers, Builder("int8.")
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
        if made in self.layers and node.op_type == "Conv":
            self._convolution(node)
        elif made in self.layers:
            self._product(node)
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

    def _convolution(self, node: NodeProto) -> None:
        source, weight = node.input[0], self.network.constants[node.input[1]]
        if source not in self.coded:
            self._code(source, source, *self.ranges[source].grid())
        bias = self.network.constants[node.input[2]] if len(node.input) > 2 else np.zeros(len(weight), np.float32)
        self._coded_result(node, *self._operands(source, self.ranges[source], weight, bias))

    def _operands(self, source: str, seen: Range, weight: np.ndarray, bias: np.ndarray) -> list[str]:
        """The decoded input, weights and bias of a layer whose weights have a row per output."""
        step = self.coded[source].step
        levels, steps = _rounded(weight, np.abs(bias) / step * (WEIGHT_LEVELS / BIAS_LEVELS))
        bias_levels = np.rint((bias - _drift(weight, levels, steps, seen, step)) / (steps * step)).astype(np.int32)
        inputs = self.builder("DequantizeLinear", *self.coded[source])
        return [inputs, self._decoded(levels, steps), self._decoded(bias_levels, steps * step)]

    def _matrix(self, node: NodeProto) -> np.ndarray:
        """With a row per output."""
        weight = self.network.constants[node.input[1]]
        return weight if attributes_of(node).get("transB") else weight.T

    def _product(self, node: NodeProto) -> None:
        source = node.input[0]
        sharing = [self._matrix(each) for each in self.network.readers[source] if each.output[0] in self.layers]
        divisors = balancing_divisors(self.ranges[source].reach, np.abs(np.vstack(sharing)).max(axis=0))
        even = self.ranges[source].divided(divisors)
        if source not in self.coded:
            self._code(source, self.builder("Mul", self._as_float(source), 1 / divisors), *even.grid())
        weight, (bias, made) = self._matrix(node) * divisors, self._bias_of(node)
        self.absorbed.add(made)
        if len(self.shapes[source]) == 2:
            bias = np.broadcast_to(bias, (1, len(weight)))[0]
            self.builder("Gemm", *self._operands(source, even, weight, bias), transB=1, into=made)
            return
        levels, steps = _rounded(weight)
        rows = self.builder("DequantizeLinear", *self.coded[source])
        product = self.builder("MatMul", rows, self._decoded(np.ascontiguousarray(levels.T), steps, axis=1))
        self.builder("Add", product, bias - _drift(weight, levels, steps, even, self.coded[source].step), into=made)

    def _bias_of(self, node: NodeProto) -> tuple[np.ndarray, str]:
        """The constant that is added to a product, and the name of the sum."""
        constants = self.network.constants
        if len(node.input) > 2:
            return constants[node.input[2]], node.output[0]
        total = self.network.only_reader(node.output[0], "Add")
        if total and total.input[1] in constants:
            return constants[total.input[1]], total.output[0]
        return np.zeros(1, np.float32), node.output[0]
