"""The models and inputs of the runs in fixtures/migrations, which version 1 wrote. Their weights are never random."""

import timm
import torch
from torch import nn


def patterned(*shape):
    return (torch.arange(torch.Size(shape).numel()).square() * 7 % 23 - 11).view(shape) / 16


def with_fixed_weights(model):
    for weight in model.parameters():
        weight.data = patterned(*weight.shape)
    return model.eval()


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.last = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, tokens, unused=None, visible_mask=None):
        return self.last((self.mix(self.words(tokens)).tanh() * visible_mask[..., None]).sum(dim=1))


def named():
    """Its inputs go by name and skip one of its arguments, and it has a classifier."""
    rows = torch.arange(120)[:, None]
    tokens = (rows // 9 ** torch.arange(3)).repeat(1, 2) % 9
    model = with_fixed_weights(Named())
    model.last.bias.data = torch.tensor([0, 2.75])
    return model, {"tokens": tokens, "visible_mask": (torch.arange(6) < 6 - rows % 4).long()}


def cait():
    """Version 1 read its first patch for a class token."""
    model = timm.create_model(
        "cait_xxs24_224", img_size=32, depth=1, depth_token_only=1, embed_dim=4, num_heads=1, num_classes=2
    )
    ramp = torch.linspace(-1, 1, 32)
    return with_fixed_weights(model), {
        "x": patterned(1, 3, 32, 32) * ramp + torch.linspace(-3, 3, 120)[:, None, None, None] * patterned(3, 1, 32)
    }
