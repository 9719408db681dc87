"""An exit as it runs: from a tapped tensor to logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from layerlens.heads.modules import Head, posterior_variance
from layerlens.models.entry import Tap
from layerlens.models.layouts import Layout


@dataclass(frozen=True)
class Site:
    """Where an exit reads the model. `name` is its layer's in the trace."""

    name: str
    tap: Tap
    layout: Layout


class Exit:
    """Heads run in float32 whatever the stages' precision, as they did when the trace was made."""

    def __init__(self, site: Site, head: Head, device: torch.device) -> None:
        self.layout, self.head, self.device = site.layout, head.for_inference(device), device

    def __call__(self, tapped: Tensor, keep: Tensor | None) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.head(self._features(tapped, keep))

    def variance(self, tapped: Tensor, keep: Tensor | None, whitener: Tensor) -> Tensor:
        """The Laplace posterior's phi' V phi."""
        with torch.autocast(self.device.type, enabled=False):
            return posterior_variance(self.head.features(self._features(tapped, keep)), whitener)

    def _features(self, tapped: Tensor, keep: Tensor | None) -> Tensor:
        """What extraction cached for this head."""
        return self.layout.to_grid(tapped, self.head.grid, keep) if self.head.grid else self.layout.pool(tapped, keep)
