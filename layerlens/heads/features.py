"""The features of one tap, as probes read them: in blocks, kept on the device while they fit."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerlens.analysis.parallel import spans
from layerlens.devices import resident_bytes

BLOCK_BYTES = 32 << 20

# From positions among the training samples to their features.
ReadFeatures = Callable[[np.ndarray], Tensor]


class Examples:
    """Features and labels at `rows`. What passes `budget` bytes is read again for every pass."""

    def __init__(
        self, read: ReadFeatures, labels: np.ndarray, rows: np.ndarray, device: torch.device, budget: float
    ) -> None:
        self._read, self._device, self.rows = read, device, rows
        self.labels = torch.from_numpy(labels[rows]).to(device)
        self.width = read(np.zeros(1, int)).shape[1]
        self._spans = spans(len(rows), BLOCK_BYTES // (4 * self.width))
        self._steps: list[Callable[[Tensor], Tensor]] = []
        self._resident = [self._load(span) for span in self._spans[: int(-(-budget // BLOCK_BYTES))]]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for index, span in enumerate(self._spans):
            yield (self._resident[index] if index < len(self._resident) else self._load(span), self.labels[span])

    def transform(self, step: Callable[[Tensor], Tensor]) -> None:
        """From now on, give `step` of each block."""
        self._steps.append(step)
        for index, block in enumerate(self._resident):
            self._resident[index] = step(block)

    def _load(self, span: slice) -> Tensor:
        block = self._read(self.rows[span]).to(self._device)
        for step in self._steps:
            block = step(block)
        return block


def examples_of(
    read: ReadFeatures, labels: np.ndarray, parts: Sequence[np.ndarray], device: torch.device
) -> list[Examples]:
    """The examples at the rows of each part. The parts share the memory by their size."""
    budget = resident_bytes(device)
    return [Examples(read, labels, rows, device, budget * len(rows) / len(labels)) for rows in parts]


@torch.no_grad()
def mean_loss(examples: Examples, logits_of: Callable[[Tensor], Tensor]) -> float:
    losses = (torch.nn.functional.cross_entropy(logits_of(x), y, reduction="sum") for x, y in examples)
    return float(sum(losses)) / len(examples)


def usable_scale(spread: Any, mean: Tensor) -> Tensor:
    """The divisor that standardises each feature, unless it varies by rounding alone and would become noise."""
    return torch.where(spread > 1e-5 * mean.abs() + 1e-12, spread, mean.abs().clamp(min=1))
