"""Samples waiting for a stage, and how their live tensors are taken apart and joined into new batches."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerlens.errors import LayerlensError

# How a live value depends on the batch: an axis number for a tensor, or one of these.
SHARED, COUNT, SHAPE = "shared", "count", "shape"

Role = int | str


@dataclass(frozen=True)
class Cohort:
    """`notes` holds arrays with one row per sample, such as its place in the input and its readings so far."""

    live: Sequence[Any]
    notes: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.notes["row"])


def find_roles(of_two: Sequence[Any], of_three: Sequence[Any], tap: str) -> list[Role]:
    """From the same live values for a batch of 2 and a batch of 3."""
    roles: list[Role] = []
    for small, large in zip(of_two, of_three, strict=True):
        if isinstance(small, Tensor):
            changed = [
                (axis, *sizes)
                for axis, sizes in enumerate(zip(small.shape, large.shape, strict=True))
                if len(set(sizes)) > 1
            ]
            follows = len(changed) == 1 and changed[0][1:] == (2, 3)
            role = changed[0][0] if follows else SHARED if not changed and torch.equal(small, large) else None
        elif isinstance(small, torch.Size) and (small[:1], large[:1], small[1:]) == ((2,), (3,), large[1:]):
            role = SHAPE
        else:
            plain = isinstance(small, int | float | str | torch.Size | torch.dtype | torch.device | None)
            role = None if not plain else SHARED if small == large else COUNT if (small, large) == (2, 3) else None
        if role is None:
            raise LayerlensError(
                f"The model cannot be stopped at {tap}: a {type(small).__name__} that later layers need does not "
                "have one row per sample. Extract again with --taps that lie between whole blocks."
            )
        roles.append(role)
    return roles


class Queue:
    """Holds views of earlier batches, so that each survivor is copied once, and only if its batch broke up."""

    def __init__(self, roles: Sequence[Role]) -> None:
        self.roles, self.waiting = roles, 0
        self._runs: deque[tuple[Cohort, int, int]] = deque()

    def add(self, cohort: Cohort, staying: np.ndarray) -> None:
        edges = np.flatnonzero(np.diff(staying, prepend=False, append=False)).reshape(-1, 2)
        self._runs.extend((cohort, start, stop) for start, stop in edges.tolist())
        self.waiting += int(staying.sum())

    def take(self, most: int) -> Cohort:
        count = left = min(most, self.waiting)
        runs = []
        while left:
            cohort, start, stop = self._runs.popleft()
            if stop - start > left:
                self._runs.appendleft((cohort, start + left, stop))
            runs.append((cohort, start, min(stop, start + left)))
            left -= runs[-1][2] - start
        self.waiting -= count
        first = runs[0][0]
        if len(runs) == 1 and count == len(first):
            return first

        def joined(position: int, role: Role) -> Any:
            if isinstance(role, int):
                return torch.cat([cohort.live[position].narrow(role, a, b - a) for cohort, a, b in runs], dim=role)
            value = first.live[position]
            return value if role == SHARED else count if role == COUNT else torch.Size((count, *value[1:]))

        notes = {name: np.concatenate([cohort.notes[name][a:b] for cohort, a, b in runs]) for name in first.notes}
        return Cohort([joined(*each) for each in enumerate(self.roles)], notes)
