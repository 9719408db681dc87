"""What values a network's tensors take on samples, channel by channel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from layerlens.engine import Feed, open_session
from layerlens.errors import LayerlensError
from layerlens.export.graphs import Builder, Network, as_model

REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean")


@dataclass(frozen=True)
class Range:
    """`low` and `high` have a row per batch and a column per channel. `mean` has a value per channel."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray

    @property
    def reach(self) -> np.ndarray:
        """Each channel's largest magnitude."""
        return np.maximum(-self.low, self.high).max(axis=0)

    def divided(self, divisors: np.ndarray) -> "Range":
        return Range(self.low / divisors, self.high / divisors, self.mean / divisors)

    def grid(self) -> tuple[np.float32, np.uint8]:
        """The step and the zero of 256 levels. They cover a typical batch, since one rare value would coarsen all."""
        low, high = min(self.low.min(axis=1).mean(), 0), max(self.high.max(axis=1).mean(), 0)
        step = np.float32((high - low) / 255 or 1)
        return step, np.uint8(round(-low / step))


def measure_ranges(network: Network, channel_axes: Mapping[str, int], feeds: Sequence[Feed]) -> dict[str, Range]:
    """Of the tensors in `channel_axes`."""
    builder, outputs = Builder(), []
    builder.copy(network.needed_for(channel_axes), network.constants)
    for name, axis in channel_axes.items():
        others = np.delete(np.arange(len(network.shapes[name])), axis)
        outputs += [builder(reduction, name, others, keepdims=0) for reduction in REDUCTIONS]
    declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    session = open_session(as_model(builder.graph(network.inputs, declared)).SerializeToString())
    columns = [np.array(column) for column in zip(*(session.run(None, feed) for feed in feeds), strict=True)]
    if not all(np.isfinite(column).all() for column in columns):
        raise LayerlensError("The model gives NaN or infinity inside, so it cannot be quantised. Drop --int8.")
    lows, highs, means = (columns[at :: len(REDUCTIONS)] for at in range(len(REDUCTIONS)))
    return {
        name: Range(low, high, mean.mean(axis=0))
        for name, low, high, mean in zip(channel_axes, lows, highs, means, strict=True)
    }
