"""How an early-exit network is trained: the short default, and the PCEE paper's recipes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.optim import Muon
from torch import nn

from layerlens.errors import require_choice
from layerlens.training.architectures import CIFAR_SIZE

WARM_UP = 0.05


@dataclass(frozen=True)
class Recipe:
    """`shift` is the largest random translation of a small image. `reserve` is the share kept for `cal`."""

    optimizer: str
    schedule: str
    learning_rate: float
    weight_decay: float
    batch_size: int
    epochs: int
    shift: int
    reserve: float

    def make_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        rate, decay = self.learning_rate, self.weight_decay
        if self.optimizer == "sgd":
            return torch.optim.SGD(network.parameters(), rate, momentum=0.9, weight_decay=decay, foreach=True)
        if self.optimizer == "adamw":
            return torch.optim.AdamW(network.parameters(), rate, weight_decay=decay, foreach=True)
        matrices = [weight for weight in network.parameters() if weight.ndim in (2, 4)]
        others = [weight for weight in network.parameters() if weight.ndim not in (2, 4)]
        groups: Any = [{"params": matrices}, {"params": others, "weight_decay": 0.0, "use_fallback": True}]
        return Muon(groups, rate, decay, momentum=0.9, nesterov=True)

    def rate_at(self, done: float) -> float:
        """The learning rate when the share `done` of all steps is over."""
        factors = {
            "triangle": min(done / WARM_UP, (1 - done) / (1 - WARM_UP)),
            "steps": 0.1 ** ((done >= 0.5) + (done >= 0.75)),
            "cosine": (1 + math.cos(math.pi * done)) / 2,
        }
        return self.learning_rate * factors[self.schedule]

    def set_rate(self, optimizer: torch.optim.Optimizer, done: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.rate_at(done)


SHORT = Recipe("muon", "triangle", 0.025, 0.05, batch_size=256, epochs=20, shift=2, reserve=0.0)
PAPER_MSDNET = Recipe("sgd", "steps", 0.01, 1e-4, batch_size=64, epochs=300, shift=4, reserve=0.1)
PAPER_MSDNET_IMAGENET = Recipe("adamw", "steps", 0.4, 1e-4, batch_size=1024, epochs=90, shift=0, reserve=0.04)
PAPER_VIT = Recipe("adamw", "cosine", 1e-3, 5e-5, batch_size=64, epochs=300, shift=4, reserve=0.1)


def choose_recipe(name: str, architecture: str, image_size: int) -> Recipe:
    require_choice("recipe", name, ("short", "paper"))
    if architecture.startswith("vit"):
        return PAPER_VIT if name == "paper" else replace(SHORT, learning_rate=0.006)
    if name == "paper":
        return PAPER_MSDNET if image_size == CIFAR_SIZE else PAPER_MSDNET_IMAGENET
    return SHORT
