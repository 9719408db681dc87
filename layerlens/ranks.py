"""The processes of one `torchrun` job. Without torchrun there is one, and nothing here does anything."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
from torch import distributed

from layerlens.data.source import Source

Value = TypeVar("Value")

# The others wait while the leader fits heads. A rank that dies is noticed at once, whatever this is.
PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def turns(self) -> slice:
        """This rank's items of a list that the ranks take in turn."""
        return slice(self.rank, None, self.size)

    def gather(self, value: Value) -> list[Value]:
        """Wait for every rank, then return each one's `value`."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def agree(self, value: Value) -> Value:
        """The leader's `value`."""
        return self.gather(value)[0]

    def fingerprinted(self, source: Source) -> Source:
        """A fingerprint takes a read of the sample, so each rank reads only its share."""
        mine = source.subset(self.share(len(source), 1))
        return source.with_fingerprints(np.concatenate(self.gather(mine.fingerprints)))

    def wait(self) -> None:
        self.agree(None)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def share(self, count: int, batch_size: int) -> slice:
        """This rank's part of `count` samples, in whole batches, so that the batches are those of one process."""
        batches = -(-count // batch_size)
        return slice(*(batches * rank // self.size * batch_size for rank in (self.rank, self.rank + 1)))


@contextmanager
def joined(gpu: torch.device | None = None) -> Iterator[Ranks]:
    """`gpu` is for ranks that exchange tensors and have one each: NCCL refuses two ranks on one."""
    # Some schedulers set WORLD_SIZE alone, for jobs that are one process.
    is_shared = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    starts = is_shared and not distributed.is_initialized()
    if starts:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        distributed.init_process_group("gloo" if gpu is None else "cpu:gloo,cuda:nccl", timeout=PATIENCE)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else Ranks()
    finally:
        if starts:
            distributed.destroy_process_group()
