"""Heads: what turns a tap's features into logits."""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerlens.training.msdnet import unit

# Height, width and channels.
Grid = tuple[int, int, int]


class LinearHead(nn.Module):
    """A linear layer on standardised features."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = {"width": width, "outputs": outputs}
        self.macs = width * outputs
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.weight = nn.Parameter(torch.zeros(outputs, width), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(outputs), requires_grad=False)

    @classmethod
    def of(cls, linear: Any) -> "LinearHead":
        head = cls(linear.in_features, linear.out_features).to(linear.weight.device)
        head.load_state_dict(linear.state_dict(), strict=False)
        return head

    def widened(self, present: np.ndarray, classes: int, absent_logit: float) -> "LinearHead":
        """A copy whose outputs are the `present` ones among `classes`. The others are constant."""
        head = type(self)(**self.arguments | {"outputs": classes}).to(self.weight.device)
        head.bias.fill_(absent_logit)
        head.weight[present], head.bias[present] = self.weight, self.bias
        head.load_state_dict(self.state_dict() | {"weight": head.weight, "bias": head.bias})
        return head.requires_grad_(False).eval()

    def features(self, pooled: Tensor) -> Tensor:
        """The input of the last linear layer."""
        return (pooled - self.mean).div_(self.scale)

    def forward(self, pooled: Tensor) -> Tensor:
        return nn.functional.linear(self.features(pooled), self.weight, self.bias)


class ConvHead(LinearHead):
    """Three small convolutions on a coarse grid of the tapped map, then a linear layer on their quadrants."""

    def __init__(self, grid: Grid, channels: int, outputs: int) -> None:
        rows, columns, inputs = self.grid = (grid[0], grid[1], grid[2])
        stride = 2 if max(rows, columns) > 8 else 1
        reduced = (-(-rows // stride), -(-columns // stride))
        quadrants = (min(2, reduced[0]), min(2, reduced[1]))
        super().__init__(channels * prod(quadrants), outputs)
        self.arguments = {"grid": self.grid, "channels": channels, "outputs": outputs}
        self.macs += rows * columns * inputs * channels + 2 * prod(reduced) * 9 * channels**2
        steps = ((inputs, 1, 1), (channels, 3, stride), (channels, 3, 1))
        self.body: nn.Module = nn.Sequential(
            *(unit(width, channels, kernel, step) for width, kernel, step in steps),
            nn.AdaptiveAvgPool2d(quadrants),
            nn.Flatten(),
        )

    def maps(self, cells: Tensor) -> Tensor:
        return cells.unflatten(1, self.grid).permute(0, 3, 1, 2)

    def features(self, cells: Tensor) -> Tensor:
        return self.body(self.maps(cells).float())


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
