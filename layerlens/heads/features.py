"""The features of one tap, as probes read them: in blocks, kept on the device while they fit."""

from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerlens.analysis.parallel import spans
from layerlens.devices import resident_bytes
from layerlens.errors import LayerlensError
from layerlens.heads.targets import Targets

BLOCK_BYTES = 32 << 20
# More would not stay in cache while they are converted.
LOADED_TOGETHER = 32

# From positions among the training samples to their features.
ReadFeatures = Callable[[np.ndarray], Tensor]


class Examples:
    """Features and targets at `rows`. What passes `budget` bytes is read again for every pass."""

    def __init__(
        self, read: ReadFeatures, targets: Targets, rows: np.ndarray, device: torch.device, budget: float
    ) -> None:
        self._read, self._targets, self.device, self.rows = read, targets, device, rows
        self.width = read(np.zeros(1, int)).shape[1]
        floats_per_sample = self.width + (targets.classes if targets.teacher else 0)
        self._spans = spans(len(rows), BLOCK_BYTES // (4 * floats_per_sample))
        self._steps: list[Callable[[Tensor], Tensor]] = []
        self._resident = [self._load(span) for span in self._spans[: ceil(budget / BLOCK_BYTES)]]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self._resident
        yield from map(self._load, self._spans[len(self._resident) :])

    def transform(self, step: Callable[[Tensor], Tensor]) -> None:
        """From now on, give `step` of each block."""
        self._steps.append(step)
        for index, (features, targets) in enumerate(self._resident):
            self._resident[index] = step(features), targets

    def _load(self, span: slice) -> tuple[Tensor, Tensor]:
        features = self._read(self.rows[span]).to(self.device)
        for step in self._steps:
            features = step(features)
        return features, self._targets(self.rows[span]).to(self.device)


def examples_of(
    read: ReadFeatures, targets: Targets, parts: Sequence[np.ndarray], device: torch.device
) -> list[Examples]:
    """The examples at the rows of each part. The parts share the memory by their size."""
    budget = resident_bytes(device)
    return [Examples(read, targets, rows, device, budget * len(rows) / len(targets)) for rows in parts]


def resident(load: ReadFeatures, count: int) -> ReadFeatures:
    """`load`, from memory if all `count` samples fit there."""
    one = load(np.zeros(1, int))
    if one.nbytes * count > resident_bytes(one.device):
        return load
    everything = one.new_empty(count, *one.shape[1:])
    for rows in spans(count, LOADED_TOGETHER):
        everything[rows] = load(np.arange(rows.start, rows.stop))
    return lambda rows: everything.index_select(0, torch.from_numpy(rows).to(one.device))


@torch.no_grad()
def mean_loss(examples: Examples, logits_of: Callable[[Tensor], Tensor]) -> float:
    losses = (torch.nn.functional.cross_entropy(logits_of(x), y, reduction="sum") for x, y in examples)
    return float(sum(losses)) / len(examples)


def usable_scale(spread: Any, mean: Tensor) -> Tensor:
    """The divisor that standardises each feature, unless it varies by rounding alone and would become noise."""
    return torch.where(spread > 1e-5 * mean.abs() + 1e-12, spread, mean.abs().clamp(min=1))


def cholesky(matrix: Tensor, growth: float) -> Tensor:
    """Rounding can leave a direction that the features never take below zero, so the diagonal grows until none is."""
    if not matrix.isfinite().all():
        raise LayerlensError("The model gives NaN, infinite or huge values at a tap. Check its weights and inputs.")
    while (result := torch.linalg.cholesky_ex(matrix)).info:
        matrix.diagonal().mul_(growth)
        growth **= 2
    return result.L
