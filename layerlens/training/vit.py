"""A vision transformer with a linear exit on every block."""

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

ATTENTION_HEADS = 8


class EarlyExitViT(nn.Module):
    """Returns one logit tensor per block. Each exit reads the mean token."""

    def __init__(self, size: int, patch: int, width: int, mlp_ratio: int, blocks: int, classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.position = nn.Parameter(_sine_positions(size // patch, width))
        self.stages = nn.ModuleList(Block(width, ATTENTION_HEADS, mlp_ratio) for _ in range(blocks))
        self.heads = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes)) for _ in range(blocks))

    def forward(self, image: Tensor) -> list[Tensor]:
        tokens, exits = self.patches(image).flatten(2).transpose(1, 2), []
        tokens = tokens + self.position.to(tokens.dtype)
        for stage, head in zip(self.stages, self.heads, strict=True):
            tokens = stage(tokens)
            exits.append(head(tokens.mean(dim=1)))
        return exits


def _sine_positions(side: int, width: int) -> Tensor:
    """A start that already knows which patches are neighbours, which short schedules have no time to learn."""
    frequencies = 100.0 ** -torch.linspace(0, 1, width // 4)
    angles = (torch.cartesian_prod(torch.arange(side), torch.arange(side))[..., None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[None] / 2
