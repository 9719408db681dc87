"""Strong heads: small convolutional networks, trained on cached grids of the frozen backbone's early maps."""

from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerlens.devices import has_fast_bfloat16
from layerlens.heads.features import ReadFeatures, resident, usable_scale
from layerlens.heads.modules import ConvHead, Grid
from layerlens.heads.targets import Targets
from layerlens.training.recipes import Recipe
from layerlens.training.seeding import seeded

# The widest head that costs at most this share of the model.
CHANNELS, HEAD_SHARE = (128, 96, 64, 48, 32), 0.01
RECIPE = Recipe("muon", "triangle", 0.02, 0.2, batch_size=128, epochs=10, shift=1, reserve=0.0)
MIN_STEPS = 200
DROPOUT, PATCH, SMOOTHING = 0.1, 0.4, 0.1


def fit_strong(
    read: ReadFeatures, targets: Targets, grid: Grid, model_macs: float, device: torch.device, seed: int
) -> ConvHead:
    random = np.random.default_rng(seed)
    with seeded(seed):
        for channels in CHANNELS:
            head = ConvHead(grid, channels, targets.classes)
            if head.macs <= HEAD_SHARE * model_macs:
                break
    head = head.to(device=device, memory_format=torch.channels_last).requires_grad_(True)  # type: ignore[call-overload]
    dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    cells = read(np.sort(random.permutation(len(targets))[:256])).float().view(-1, grid[2]).to(device)
    mean, scale = cells.mean(dim=0), usable_scale(cells.std(dim=0), cells.mean(dim=0))

    def standardised(rows: np.ndarray) -> Tensor:
        return read(rows).to(device).float().view(len(rows), *grid).sub_(mean).div_(scale).to(dtype)

    batch_of = resident(standardised, len(targets))
    optimizer = RECIPE.make_optimizer(head)
    # A teacher's answers are smooth already.
    smoothing = 0 if targets.teacher else SMOOTHING
    per_epoch = ceil(len(targets) / RECIPE.batch_size)
    epochs = max(RECIPE.epochs, min(ceil(MIN_STEPS / per_epoch), 4 * RECIPE.epochs))
    batches = (rows for _ in range(epochs) for rows in np.array_split(random.permutation(len(targets)), per_epoch))
    for step, rows in enumerate(batches):
        RECIPE.set_rate(optimizer, (step + 0.5) / (epochs * per_epoch))
        with torch.enable_grad():
            # Inside another autocast, even a disabled one, cached casts would outlast the weights' updates.
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False):
                features = head.pooled(_augmented(batch_of(rows), random))
            logits = nn.functional.linear(features.float(), head.weight, head.bias)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, targets(rows).to(device), label_smoothing=smoothing).backward()
        optimizer.step()
    optimizer.zero_grad()
    _absorb_standardisation(head.requires_grad_(False).eval(), mean, scale)
    return head


def _augmented(grids: Tensor, random: np.random.Generator) -> Tensor:
    """Shifts grids (N, H, W, C), and blanks a patch and some channels of each.

    They are not mirrored: a mirrored image would excite other channels, and pretending otherwise costs accuracy.
    """
    count, height, width, channels = grids.shape
    rows, columns = (
        abs(np.arange(side) - random.integers(side, size=(count, 1))) < PATCH * side / 2 for side in (height, width)
    )
    outside = ~(rows[:, :, None, None] & columns[:, None, :, None])
    kept = (random.random((count, 1, 1, channels)) >= DROPOUT) / (1 - DROPOUT)
    grids = grids.roll(random.integers(-RECIPE.shift, RECIPE.shift + 1, 2).tolist(), (1, 2))
    return grids.mul_(torch.from_numpy(outside).to(grids)).mul_(torch.from_numpy(kept).float().to(grids))


def _absorb_standardisation(head: ConvHead, mean: Tensor, scale: Tensor) -> None:
    first: Any = head.body.get_submodule("0")
    first[0].weight /= scale[:, None, None]
    first[1].running_mean += first[0].weight.flatten(1) @ mean
