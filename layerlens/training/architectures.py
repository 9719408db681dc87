"""The early-exit networks that `train` builds, by name and input size."""

from collections.abc import Callable

from torch import nn

from layerlens.errors import LayerlensError, require_choice
from layerlens.training.msdnet import CIFAR, IMAGENET, MSDNet
from layerlens.training.vit import EarlyExitViT

CIFAR_SIZE, IMAGENET_SIZE = 32, 224

Build = Callable[[int, int], nn.Module]


def _msdnet(cifar_exits: int, imagenet_layers_per_exit: int) -> Build:
    def build(size: int, classes: int) -> nn.Module:
        if size == CIFAR_SIZE:
            return MSDNet(CIFAR, range(1, cifar_exits + 1), classes)
        return MSDNet(IMAGENET, [imagenet_layers_per_exit] * 5, classes)

    return build


def _vit(blocks: int) -> Build:
    def build(size: int, classes: int) -> nn.Module:
        patch, width, mlp_ratio = (4, 128, 2) if size == CIFAR_SIZE else (16, 384, 4)
        return EarlyExitViT(size, patch, width, mlp_ratio, blocks, classes)

    return build


ARCHITECTURES: dict[str, Build] = {
    "msdnet-small": _msdnet(4, 4),
    "msdnet-medium": _msdnet(6, 6),
    "msdnet-large": _msdnet(8, 7),
    "vit-small": _vit(6),
    "vit-large": _vit(12),
}


def build_network(architecture: str, classes: int, size: int = CIFAR_SIZE) -> nn.Module:
    """An untrained network for square images of 32 or 224 pixels."""
    require_choice("architecture", architecture, ARCHITECTURES)
    if size not in (CIFAR_SIZE, IMAGENET_SIZE):
        raise LayerlensError(f"These networks take images of {CIFAR_SIZE} or {IMAGENET_SIZE} pixels, not {size}.")
    return ARCHITECTURES[architecture](size, classes)
