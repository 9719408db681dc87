"""Rewrites that leave a network's answers as they are, and make it faster or more exact in int8."""

from dataclasses import replace

import numpy as np
from onnx import NodeProto

from layerlens.export.graphs import Builder, Network, attributes_of
from layerlens.export.ranges import Range

# These give the same result whether their channels are scaled before or after.
PASSING = ("Relu", "MaxPool", "Add")
MAP_AXES = {2, 3}
# Against the strongest channel. A fainter one counts as silent.
FAINTEST = 1e-12
# The power of the spread between channels that activations keep, and the most that one differs from the median.
LEFT_IN_ACTIVATIONS, SPREAD = 0.3, 1.5


def is_convolution(network: Network, node: NodeProto | None) -> bool:
    """Over a map, with constant weights."""
    if node is None or node.op_type != "Conv" or not network.constants.keys() >= set(node.input[1:]):
        return False
    return network.constants[node.input[1]].ndim == 4


def pools_as_convolutions(network: Network) -> Network:
    """A head's average pool becomes a convolution per channel, which has a fast int8 kernel and can be balanced."""
    builder = Builder("pool.")
    for node in network.nodes:
        options = attributes_of(node)
        is_plain = node.op_type == "AveragePool" and not any([*options.get("pads", ()), options.get("ceil_mode")])
        if is_plain and is_convolution(network, network.only_reader(node.output[0], "Conv")):
            channels, kernel = int(network.shapes[node.output[0]][1]), options["kernel_shape"]
            weight = np.full((channels, 1, *kernel), 1 / np.prod(kernel))
            builder("Conv", node.input[0], weight, into=node.output[0], group=channels, strides=options["strides"])
        else:
            builder.nodes.append(node)
    return replace(network, nodes=builder.nodes, constants=network.constants | builder.constants)


def balancing_divisors(reach: np.ndarray, weight_reach: np.ndarray) -> np.ndarray:
    """Per channel, what to divide an activation by and multiply its weights by, so that they share the spread.

    It is SmoothQuant's rule (Xiao et al., 2023), leaning toward even activations, whose rounding matters more.
    """
    shared = np.multiply(reach, weight_reach, dtype=float) ** LEFT_IN_ACTIVATIONS
    if not shared.any():
        return np.ones_like(reach)
    typical = np.median(shared[shared > 0])
    divisors = reach / shared.clip(typical / SPREAD, typical * SPREAD)
    # A channel that never fired gets weights of the usual size.
    is_live = reach > FAINTEST * reach.max()
    for_silent = np.median((divisors * weight_reach)[is_live]) / np.maximum(weight_reach, np.median(weight_reach) or 1)
    return np.where(is_live, divisors, for_silent).astype(np.float32)


def balanced(network: Network, ranges: dict[str, Range]) -> tuple[Network, dict[str, Range]]:
    """Evens out the channels of the maps between convolutions, whose weights absorb the change."""
    constants, ranges = dict(network.constants), dict(ranges)
    after_means: dict[str, np.ndarray] = {}
    for stream in _streams(network):
        makers = [node for name in stream if (node := network.makers[name]).op_type not in PASSING]
        readers = [node for name in stream for node in network.readers[name] if node.op_type not in PASSING]
        means = [node for node in readers if _is_mean_of_map(network, node)]
        readers = [node for node in readers if node not in means]
        if not all(_has_own_weights(network, node) for node in (*makers, *readers)):
            continue
        measured = [name for name in stream if name in ranges]
        reach = np.max([ranges[name].reach for name in measured], axis=0)
        weights = [_grouped(node, constants[node.input[1]]) for node in readers]
        divisors = balancing_divisors(reach, _weight_reach(weights, reach))
        for node in readers:
            grouped = _grouped(node, weight := constants[node.input[1]])
            constants[node.input[1]] = (grouped * divisors.reshape(len(grouped), 1, -1, 1)).reshape(weight.shape)
        for name in (name for node in makers for name in node.input[1:]):
            constants[name] = (constants[name].T / divisors).T
        ranges |= {name: ranges[name].divided(divisors) for name in measured}
        after_means |= {node.output[0]: divisors for node in means}
    return _with_factors(replace(network, constants=constants), after_means), ranges


def _streams(network: Network) -> list[list[str]]:
    """Sets of maps that must be scaled alike, such as all that meet in a chain of residual sums."""
    stream_of: dict[str, list[str]] = {}
    spoilt = set[str]()
    for node in network.nodes:
        if is_convolution(network, node):
            stream_of[node.output[0]] = [node.output[0]]
        elif node.op_type in PASSING and stream_of.keys() & set(node.input):
            joined = list(dict.fromkeys(name for each in node.input for name in stream_of.get(each, ())))
            joined.append(node.output[0])
            stream_of |= dict.fromkeys(joined, joined)
            if not stream_of.keys() >= set(node.input) or len({network.shapes[name][1] for name in joined}) > 1:
                spoilt.add(node.output[0])
    return [stream for name, stream in stream_of.items() if name == stream[0] and spoilt.isdisjoint(stream)]


def _is_mean_of_map(network: Network, node: NodeProto) -> bool:
    axes = network.constants.get(node.input[-1], np.zeros(1, int))
    return node.op_type == "ReduceMean" and set(axes % 4) == MAP_AXES


def _has_own_weights(network: Network, node: NodeProto) -> bool:
    """The converter stores equal weights once."""
    return is_convolution(network, node) and all(len(network.readers[name]) == 1 for name in node.input[1:])


def _grouped(node: NodeProto, weight: np.ndarray) -> np.ndarray:
    """Of shape (groups, outputs of each, inputs of each, positions)."""
    return weight.reshape(attributes_of(node).get("group", 1), -1, weight.shape[1], weight[0, 0].size)


def _weight_reach(grouped: list[np.ndarray], reach: np.ndarray) -> np.ndarray:
    """Each input channel's largest weight. A convolution per channel takes any scale, so it asks for even channels."""
    mixing = [np.abs(weight).max(axis=(1, 3)).ravel() for weight in grouped if weight.shape[2] > 1]
    return np.max(mixing, axis=0) if mixing else 1 / np.where(reach > 0, reach, 1)


def _with_factors(network: Network, factors: dict[str, np.ndarray]) -> Network:
    """Multiplies the channels of the named means."""
    builder = Builder("restore.")
    for node in network.nodes:
        if (name := node.output[0]) in factors:
            factor = factors[name].reshape(-1, *network.shapes[name][2:])
            builder("Mul", builder(node.op_type, *node.input, **attributes_of(node)), factor, into=name)
        else:
            builder.nodes.append(node)
    return replace(network, nodes=builder.nodes, constants=network.constants | builder.constants)
