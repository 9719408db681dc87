"""MSDNet (Huang et al., ICLR 2018). Its state is one feature map per live scale, finest first."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    """Scale s has `channels * factors[s]` channels at first, and gains `growth * factors[s]` a layer."""

    channels: int
    growth: int
    factors: tuple[int, ...]
    head_width: int | None


CIFAR = Shape(channels=16, growth=6, factors=(1, 2, 4), head_width=128)
IMAGENET = Shape(channels=32, growth=16, factors=(1, 2, 4, 4), head_width=None)


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _branch(inputs: int, outputs: int, factor: int, stride: int) -> nn.Sequential:
    bottleneck = min(inputs, factor * outputs)
    return nn.Sequential(unit(inputs, bottleneck, 1), unit(bottleneck, outputs, 3, stride))


class _Stem(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        widths = [shape.channels * factor for factor in shape.factors]
        finest = unit(3, widths[0], 3)
        if shape is IMAGENET:
            finest = nn.Sequential(unit(3, widths[0], 7, 2, bias=True), nn.MaxPool2d(3, 2, 1))
        coarser = [unit(widths[scale - 1], widths[scale], 3, 2) for scale in range(1, len(widths))]
        self.scales = nn.ModuleList([finest, *coarser])

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = [image]
        for scale in self.scales:
            maps.append(scale(maps[-1]))
        return maps[1:]


class _Grow(nn.Module):
    """One scale of one layer: its input, with new channels appended."""

    def __init__(self, channels: int, growth: int, factor: int, finer_factor: int | None) -> None:
        super().__init__()
        new = growth * factor // (2 if finer_factor else 1)
        self.own = _branch(channels * factor, new, factor, 1)
        self.finer = _branch(channels * finer_factor, new, finer_factor, 2) if finer_factor else None

    def forward(self, own: Tensor, finer: Tensor | None) -> Tensor:
        from_finer = [] if self.finer is None else [self.finer(finer)]
        return torch.cat([own, *from_finer, self.own(own)], dim=1)


class _Layer(nn.Module):
    def __init__(self, channels: int, growth: int, read_factors: Sequence[int], drops_scale: bool) -> None:
        super().__init__()
        self.first = int(drops_scale)
        finer_factors = [None, *read_factors]
        kept = range(self.first, len(read_factors))
        self.scales = nn.ModuleList(_Grow(channels, growth, read_factors[s], finer_factors[s]) for s in kept)
        grown = channels + growth
        self.channels = grown // 2 if drops_scale else grown
        self.transitions = nn.ModuleList(
            unit(grown * read_factors[s], self.channels * read_factors[s], 1) if drops_scale else nn.Identity()
            for s in kept
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        finer = [None, *maps]
        steps = enumerate(zip(self.scales, self.transitions, strict=True), self.first)
        return [transition(grow(maps[scale], finer[scale])) for scale, (grow, transition) in steps]


class MSDNet(nn.Module):
    """Returns one logit tensor per exit. `layers_per_exit` counts the layers between exits."""

    def __init__(self, shape: Shape, layers_per_exit: Sequence[int], classes: int) -> None:
        super().__init__()
        self.stem = _Stem(shape)
        self.stages, self.heads = nn.ModuleList(), nn.ModuleList()
        layers_per_scale = ceil(sum(layers_per_exit) / len(shape.factors))
        channels, finest_read, depth = shape.channels, 0, 0
        for count in layers_per_exit:
            stage = nn.Sequential()
            for _ in range(count):
                finest_kept = depth // layers_per_scale
                layer = _Layer(channels, shape.growth, shape.factors[finest_read:], finest_kept > finest_read)
                stage.append(layer)
                channels, finest_read, depth = layer.channels, finest_kept, depth + 1
            self.stages.append(stage)
            coarsest = channels * shape.factors[-1]
            width = shape.head_width or coarsest
            self.heads.append(
                nn.Sequential(
                    unit(coarsest, width, 3, 2),
                    unit(width, width, 3, 2),
                    nn.AdaptiveAvgPool2d(1),
                    nn.Flatten(),
                    nn.Linear(width, classes),
                )
            )

    def forward(self, image: Tensor) -> list[Tensor]:
        maps, exits = self.stem(image), []
        for stage, head in zip(self.stages, self.heads, strict=True):
            maps = stage(maps)
            exits.append(head(maps[-1]))
        return exits
