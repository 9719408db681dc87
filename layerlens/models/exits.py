"""An exit as it runs: from a tapped tensor to logits. Timing and the runtime share it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from layerlens.heads.modules import ConvHead, posterior_variance
from layerlens.models.fusion import optimised
from layerlens.models.pooling import Layout


class Exit:
    def __init__(self, layout: Layout, head: nn.Module) -> None:
        self.layout, self.head = layout, for_inference(head)
        self.grid = head.grid if isinstance(head, ConvHead) else None

    def features(self, tapped: Tensor, keep: Tensor | None) -> Tensor:
        """What extraction cached for this head."""
        return self.layout.to_grid(tapped, self.grid, keep) if self.grid else self.layout.pool(tapped, keep)

    def __call__(self, tapped: Tensor, keep: Tensor | None) -> Tensor:
        with full_precision(tapped):
            return self.head(self.features(tapped, keep))

    def variance(self, tapped: Tensor, keep: Tensor | None, whitener: Tensor) -> Tensor:
        """The Laplace posterior's phi' V phi."""
        head: Any = self.head
        with full_precision(tapped):
            return posterior_variance(head.features(self.features(tapped, keep)), whitener)


def full_precision(like: Tensor) -> torch.autocast:
    """Heads run in float32 whatever the backbone's precision, as they did when the trace was made."""
    return torch.autocast(like.device.type, enabled=False)


def for_inference(head: nn.Module) -> nn.Module:
    if isinstance(head, ConvHead):
        head = copy.deepcopy(head)
        head.body = optimised(head.body)
    return head
