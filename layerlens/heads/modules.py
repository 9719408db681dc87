"""Heads: what turns a tap's features into logits."""

import copy
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from layerlens import onednn
from layerlens.training.msdnet import unit

# Height, width and channels.
Grid = tuple[int, int, int]
# An empty slot's attention score, and a value below any sum of two GELUs.
EMPTY, LOWEST = -1e4, -1.0


class Slots(NamedTuple):
    """A sequence's real tokens, one to a slot, or averaged into `size` slots if there are more. The rest are 0."""

    size: int
    channels: int


def average_down(maps: Tensor, height: int, width: int) -> Tensor:
    """torch's adaptive average pooling, from operators that every device and ONNX have."""
    for axis, size in ((2, height), (3, width)):
        side = maps.shape[axis]
        if side % size and (size > 2 or side < size):
            windows = [slice(at * side // size, -(-(at + 1) * side // size)) for at in range(size)]
            maps = torch.stack([maps.movedim(axis, 0)[window].mean(dim=0) for window in windows], dim=axis)
    # Two windows over an odd side share its middle.
    kernel = (-(-maps.shape[2] // height), -(-maps.shape[3] // width))
    return nn.functional.avg_pool2d(maps, kernel, (maps.shape[2] // height, maps.shape[3] // width))


class Head(nn.Module):
    """`arguments` build it again. It reads a tap's pooled features, or its map averaged down to `grid`."""

    arguments: dict[str, Any]
    grid: Grid | Slots | None = None
    macs = 0

    def features(self, pooled: Tensor) -> Tensor:
        """The input of the last linear layer, if there is one."""
        return pooled[:, :0]

    def for_inference(self, device: torch.device) -> "Head":
        return copy.deepcopy(self).to(device)


class OutputHead(Head):
    """Reads what the model itself returns: logits, or `probabilities`. One number z stands for the logits (0, z)."""

    def __init__(self, probabilities: bool = False) -> None:
        super().__init__()
        self.arguments = {"probabilities": probabilities}

    def forward(self, output: Tensor) -> Tensor:
        is_binary = output.shape[1] == 1
        if self.arguments["probabilities"]:
            return (torch.cat([1 - output, output], dim=1) if is_binary else output).log()
        return nn.functional.pad(output, (1, 0)) if is_binary else output


class LinearHead(Head):
    """A linear layer on standardised features."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.arguments = {"width": width, "outputs": outputs}
        self.macs = width * outputs
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.weight = nn.Parameter(torch.zeros(outputs, width), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(outputs), requires_grad=False)

    @classmethod
    def of(cls, linear: Any) -> "LinearHead":
        """A model's own last layer. One logit z becomes the logits (0, z)."""
        head = cls(linear.in_features, max(2, linear.out_features))
        head.weight[-linear.out_features :] = linear.weight.detach()
        if linear.bias is not None:
            head.bias[-linear.out_features :] = linear.bias.detach()
        return head

    def widened(self, present: np.ndarray, classes: int, absent_logit: float) -> "LinearHead":
        """A copy whose outputs are the `present` ones among `classes`. The others are constant."""
        head = type(self)(**self.arguments | {"outputs": classes}).to(self.weight.device)
        head.bias.fill_(absent_logit)
        head.weight[present], head.bias[present] = self.weight, self.bias
        head.load_state_dict(self.state_dict() | {"weight": head.weight, "bias": head.bias})
        return head.requires_grad_(False).eval()

    def features(self, pooled: Tensor) -> Tensor:
        return (pooled - self.mean).div_(self.scale)

    def forward(self, pooled: Tensor) -> Tensor:
        return nn.functional.linear(self.features(pooled), self.weight, self.bias)


class ConvHead(LinearHead):
    """Three small convolutions on a coarse grid of the tapped map, then a linear layer on their quadrants."""

    grid: Grid

    def __init__(self, grid: Grid, channels: int, outputs: int) -> None:
        rows, columns, inputs = grid
        stride = 2 if max(rows, columns) > 8 else 1
        reduced = (-(-rows // stride), -(-columns // stride))
        quadrants = (min(2, reduced[0]), min(2, reduced[1]))
        super().__init__(channels * prod(quadrants), outputs)
        self.grid, self.quadrants = (rows, columns, inputs), quadrants
        self.arguments = {"grid": self.grid, "channels": channels, "outputs": outputs}
        self.macs += rows * columns * inputs * channels + 2 * prod(reduced) * 9 * channels**2
        self.body: Any = nn.Sequential(
            unit(inputs, channels, 1), unit(channels, channels, 3, stride), unit(channels, channels, 3)
        )

    def features(self, cells: Tensor) -> Tensor:
        return self.pooled(cells.unflatten(1, self.grid).float())

    def pooled(self, grids: Tensor) -> Tensor:
        """From grids of shape (samples, height, width, channels)."""
        return average_down(self.body(grids.permute(0, 3, 1, 2)), *self.quadrants).flatten(1)

    def for_inference(self, device: torch.device) -> Head:
        head = copy.deepcopy(self).to(device).eval()
        for position, (convolution, norm, relu) in enumerate(head.body):
            fused = fuse_conv_bn_eval(convolution, norm).to(memory_format=torch.channels_last)
            head.body[position] = nn.Sequential(fused, relu)
            if onednn.supports(device):
                geometry = (fused.padding, fused.stride, fused.dilation, fused.groups)
                head.body[position] = onednn.Convolution(fused.weight, fused.bias, geometry, relu=True)
        return head


class TokenHead(LinearHead):
    """Narrows each token, mixes it with its neighbours, and pools by attention and by the maximum.

    It is priced at `tokens` tokens.
    """

    grid: Slots

    def __init__(self, slots: Slots, width: int, outputs: int, tokens: int) -> None:
        super().__init__(2 * width, outputs)
        self.grid = Slots(*slots)
        self.arguments = {"slots": self.grid, "width": width, "outputs": outputs, "tokens": tokens}
        self.macs += tokens * width * (self.grid.channels + 3 * width + 2)
        self.narrow: Any = nn.Linear(self.grid.channels, width)
        self.mix: Any = nn.Linear(3 * width, width)
        self.attend = nn.Linear(width, 1)

    def features(self, cells: Tensor) -> Tensor:
        tokens = cells.unflatten(1, (-1, self.grid.channels)).float()
        return self.pooled(tokens, torch.linalg.vector_norm(tokens, dim=2) > 0)

    def pooled(self, tokens: Tensor, filled: Tensor) -> Tensor:
        """From tokens (samples, slots, channels), and a mask of the slots that hold one."""
        return self.pooled_narrow(self.narrow(tokens), filled)

    def pooled_narrow(self, narrowed: Tensor, filled: Tensor) -> Tensor:
        """The same, from tokens that have been through `narrow`."""
        real = filled[..., None]
        narrow = nn.functional.gelu(narrowed) * real
        padded = nn.functional.pad(narrow, (0, 0, 1, 1))
        mixed = narrow + nn.functional.gelu(self.mix(torch.cat([padded[:, :-2], narrow, padded[:, 2:]], dim=2)))
        attention = self.attend(mixed).masked_fill(~real, EMPTY).softmax(dim=1)
        return torch.cat([(attention * mixed).sum(dim=1), mixed.masked_fill(~real, LOWEST).amax(dim=1)], dim=1)

    def for_inference(self, device: torch.device) -> Head:
        head = copy.deepcopy(self).to(device)
        if onednn.supports(device):
            head.narrow, head.mix = (onednn.Linear(layer.weight, layer.bias) for layer in (head.narrow, head.mix))
        return head


class BayesianHead(LinearHead):
    """A regression head in float64. `whitener` R has R' R = Sigma, the posterior covariance of its weights."""

    whitener: Tensor
    noise: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)
        self.arguments = {"width": width}
        self.macs = width + (width + 1) ** 2
        self.register_buffer("whitener", torch.zeros(width + 1, width + 1))
        self.register_buffer("noise", torch.ones(()))
        self.double()

    def forward(self, pooled: Tensor) -> Tensor:
        """The posterior mean and variance of the function, of shape (samples, 2)."""
        variance = posterior_variance(self.features(pooled), self.whitener)
        return torch.column_stack([super().forward(pooled), variance])


def posterior_variance(features: Tensor, whitener: Tensor) -> Tensor:
    """h' R' R h for each h = (features, 1)."""
    return nn.functional.linear(features, whitener[:, :-1], whitener[:, -1]).square_().sum(dim=1)
