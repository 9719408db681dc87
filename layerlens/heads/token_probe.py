"""Strong heads for sequences: a small network over all of a sample's tokens, trained on cached ones."""

from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

from layerlens.analysis.parallel import spans
from layerlens.heads.features import ReadFeatures, resident, usable_scale
from layerlens.heads.modules import Slots, TokenHead
from layerlens.heads.targets import Targets
from layerlens.training.seeding import seeded

WIDTH = 96
BATCH, EPOCHS, MIN_STEPS = 32, 3, 400
LEARNING_RATE, WEIGHT_DECAY, DROPOUT = 2e-3, 0.05, 0.15
# Batches are of similar length, to within about this many tokens.
JITTER = 4


def fit_tokens(
    read: ReadFeatures, targets: Targets, slots: Slots, tokens: int, device: torch.device, seed: int
) -> TokenHead:
    """`tokens` is a typical sample's count, at which the head is priced."""
    random, count = np.random.default_rng(seed), len(targets)
    noise = torch.Generator().manual_seed(seed)
    with seeded(seed):
        head = TokenHead(slots, WIDTH, targets.classes, min(tokens, slots.size)).to(device).requires_grad_(True)
    cells_of = resident(lambda rows: read(rows).to(device).view(len(rows), *slots), count)
    lengths = np.concatenate([_filled(cells_of(np.arange(count)[rows])).sum(dim=1).cpu() for rows in spans(count, 256)])
    some = cells_of(np.sort(random.permutation(count)[:512]))
    some = some[_filled(some)].float()
    mean, scale = some.mean(dim=0), usable_scale(some.std(dim=0), some.mean(dim=0))

    per_epoch = ceil(count / BATCH)
    epochs = max(EPOCHS, min(ceil(MIN_STEPS / per_epoch), 6 * EPOCHS))
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=WEIGHT_DECAY, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, epochs * per_epoch + 1, pct_start=0.1)
    for _ in range(epochs):
        batches = np.array_split(np.argsort(lengths + JITTER * random.random(count)), per_epoch)
        for rows in (batches[at] for at in random.permutation(per_epoch)):
            cells = cells_of(rows)[:, : max(1, lengths[rows].max())]
            kept = (torch.rand(len(rows), 1, slots.channels, generator=noise) >= DROPOUT).to(device) / (1 - DROPOUT)
            with torch.enable_grad():
                features = head.pooled((cells - mean).mul_(kept / scale), _filled(cells))
                logits = nn.functional.linear(features, head.weight, head.bias)
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits, targets(rows).to(device)).backward()
            optimizer.step()
            schedule.step()
    optimizer.zero_grad()
    head.requires_grad_(False).eval()
    head.narrow.weight.div_(scale)
    head.narrow.bias.sub_(head.narrow.weight @ mean)
    return head


def _filled(cells: Tensor) -> Tensor:
    return cells.abs().amax(dim=2) > 0
