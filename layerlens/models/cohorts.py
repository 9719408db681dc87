"""Samples waiting for a stage, and how their live values are taken apart and joined into new batches."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerlens.models.cutting import PER_SAMPLE, SHARED, Role
from layerlens.models.history import History
from layerlens.models.signature import SHORTEST, resized


@dataclass(frozen=True)
class Cohort:
    """`rows` are the samples' places in the input, and `keep` marks the real tokens that `lengths` count."""

    rows: np.ndarray
    lengths: np.ndarray
    live: Sequence[Any]
    keep: Tensor | None
    history: History

    def __len__(self) -> int:
        return len(self.rows)


class _Stretch(NamedTuple):
    cohort: Cohort
    start: int
    stop: int


class Queue:
    """Holds stretches of earlier batches, so that each survivor is copied once, and only if its batch broke up."""

    def __init__(self, roles: Sequence[Role], pads: Sequence[int] | None) -> None:
        self.roles, self.pads, self.waiting = roles, pads, 0
        self._stretches: deque[_Stretch] = deque()

    def add(self, cohort: Cohort, staying: np.ndarray) -> None:
        edges = np.flatnonzero(np.diff(staying, prepend=False, append=False)).reshape(-1, 2)
        self._stretches.extend(_Stretch(cohort, start, stop) for start, stop in edges.tolist())
        self.waiting += int(staying.sum())

    def holds(self, marks: Callable[[History], np.ndarray]) -> bool:
        """Whether `marks` is true of any sample that waits."""
        return any(marks(cohort.history)[start:stop].any() for cohort, start, stop in self._stretches)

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
        return cohort if is_whole else _joined(taken, self.roles, self.pads)


def _joined(stretches: Sequence[_Stretch], roles: Sequence[Role], pads: Sequence[int] | None) -> Cohort:
    """With `pads`, sequences are cut or padded to the longest among them."""
    first = stretches[0].cohort

    def gathered(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([array[start:stop] for array, (_, start, stop) in zip(arrays, stretches, strict=True)])

    def stacked(tensors: Sequence[Any], axis: int, pad: int) -> Tensor:
        parts = [x.narrow(axis, start, stop - start) for x, (_, start, stop) in zip(tensors, stretches, strict=True)]
        return torch.cat([resized(part, longest, pad) for part in parts] if pads else parts, axis)

    def live(position: int, role: Any) -> Any:
        if role == SHARED:
            return first.live[position]
        if role == PER_SAMPLE:
            return first.live[position] // len(first) * len(rows)
        return stacked([cohort.live[position] for cohort in cohorts], role, pads[position] if pads else 0)

    cohorts = [stretch.cohort for stretch in stretches]
    rows, lengths = gathered([cohort.rows for cohort in cohorts]), gathered([cohort.lengths for cohort in cohorts])
    longest = int(lengths.max(initial=SHORTEST))
    keep = None if first.keep is None else stacked([cohort.keep for cohort in cohorts], 0, False)
    history = {name: gathered([cohort.history[name] for cohort in cohorts]) for name in first.history}
    return Cohort(rows, lengths, [live(*each) for each in enumerate(roles)], keep, history)
