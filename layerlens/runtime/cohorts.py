"""Samples waiting for a stage, and how their live values are taken apart and joined into new batches."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerlens.models.cutting import PER_SAMPLE, SHARED, Role


@dataclass(frozen=True)
class Cohort:
    """`rows` are the samples' places in the input, and `keep` marks their real tokens.

    `history` has what the exits so far said, in arrays of shape (samples, exits, ...).
    """

    rows: np.ndarray
    live: Sequence[Any]
    keep: Tensor | None
    history: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.rows)


class _Stretch(NamedTuple):
    cohort: Cohort
    start: int
    stop: int


class Queue:
    """Holds stretches of earlier batches, so that each survivor is copied once, and only if its batch broke up."""

    def __init__(self, roles: Sequence[Role]) -> None:
        self.roles, self.waiting = roles, 0
        self._stretches: deque[_Stretch] = deque()

    def add(self, cohort: Cohort, staying: np.ndarray) -> None:
        edges = np.flatnonzero(np.diff(staying, prepend=False, append=False)).reshape(-1, 2)
        self._stretches.extend(_Stretch(cohort, start, stop) for start, stop in edges.tolist())
        self.waiting += int(staying.sum())

    def take(self, most: int) -> Cohort:
        taken, left = [], min(most, self.waiting)
        self.waiting -= left
        while left:
            cohort, start, stop = self._stretches.popleft()
            if stop - start > left:
                self._stretches.appendleft(_Stretch(cohort, start + left, stop))
                stop = start + left
            taken.append(_Stretch(cohort, start, stop))
            left -= stop - start
        is_whole = len(taken) == 1 and stop - start == len(cohort)
        return cohort if is_whole else _joined(taken, self.roles)


def _joined(stretches: Sequence[_Stretch], roles: Sequence[Role]) -> Cohort:
    first = stretches[0].cohort
    rows = np.concatenate([cohort.rows[start:stop] for cohort, start, stop in stretches])

    def live(position: int, role: Any) -> Any:
        if role == SHARED:
            return first.live[position]
        if role == PER_SAMPLE:
            return first.live[position] // len(first) * len(rows)
        return torch.cat(
            [cohort.live[position].narrow(role, start, stop - start) for cohort, start, stop in stretches], role
        )

    keeps = [cohort.keep[start:stop] for cohort, start, stop in stretches if cohort.keep is not None]
    history = {
        name: np.concatenate([cohort.history[name][start:stop] for cohort, start, stop in stretches])
        for name in first.history
    }
    return Cohort(rows, [live(*each) for each in enumerate(roles)], torch.cat(keeps) if keeps else None, history)
