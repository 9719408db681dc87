"""The caches that one extraction fills together: pooled features, and the grids that strong heads read."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from layerlens.analysis.parallel import spans
from layerlens.devices import halved
from layerlens.errors import LayerlensError
from layerlens.extract.extractor import GRIDS, POOLED, Extractor
from layerlens.extract.shards import FeatureCache
from layerlens.files.access import digest
from layerlens.models.signature import Inputs
from layerlens.progress import note
from layerlens.ranks import Ranks

GRID_SAMPLES, POOLED_SAMPLES = 64, 2048

# Takes a batch's inputs, its samples' fingerprints and their ids.
Add = Callable[[Inputs, np.ndarray, np.ndarray], None]


class FeatureStore:
    def __init__(self, folder: Path, extractor: Extractor, ranks: Ranks) -> None:
        self.folder, self.extractor, self.ranks = folder, extractor, ranks
        self.device, self._largest_batch = extractor.model.device, sys.maxsize
        folder.mkdir(parents=True, exist_ok=True)
        names, widths = [site.name for site in extractor.sites], [site.layout.shape[0] for site in extractor.sites]
        self.caches = {POOLED: FeatureCache(folder, names, widths, np.float32)}
        if grids := extractor.grids:
            names, widths = [names[position] for position in grids], list(map(prod, grids.values()))
            self.caches[GRIDS] = FeatureCache(
                folder / f"grids-{digest(list(grids.items()))}", names, widths, np.float16
            )
        ranks.wait()
        for cache in self.caches.values():
            cache.discard_damaged(ranks.turns)
        self._index()

    def _index(self) -> None:
        """All ranks must see the same shards, so none may be writing."""
        self.ranks.wait()
        for cache in self.caches.values():
            cache.index()
        self.ranks.wait()

    def has(self, fingerprints: np.ndarray) -> np.ndarray:
        return np.all([cache.has(fingerprints) for cache in self.caches.values()], axis=0)

    def read(self, position: int, fingerprints: np.ndarray) -> Tensor:
        """What the head at a site takes."""
        if position in self.extractor.grids:
            return self.caches[GRIDS].read(list(self.extractor.grids).index(position), fingerprints)
        return self.caches[POOLED].read(position, fingerprints)

    @torch.no_grad()
    def apply(
        self, function: Callable[[Tensor], Tensor], position: int, fingerprints: np.ndarray, device: torch.device
    ) -> np.ndarray:
        """`function` of the features at a site, computed on `device`."""
        return torch.cat([function(block).cpu() for block in self.blocks(position, fingerprints, device)]).numpy()

    def blocks(self, position: int, fingerprints: np.ndarray, device: torch.device) -> Iterator[Tensor]:
        """The features at a site, a few samples at a time."""
        step = GRID_SAMPLES if position in self.extractor.grids else POOLED_SAMPLES
        return (self.read(position, fingerprints[rows]).to(device) for rows in spans(len(fingerprints), step))

    def bytes_per_sample(self) -> int:
        return sum(cache.record.itemsize for cache in self.caches.values())

    def reserve(self, needed: int) -> None:
        """Say how much disk is about to be used, and refuse if it is not there."""
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise LayerlensError(
                f"The feature cache needs {decimal(needed)}, but {self.folder} has {decimal(free)} free. "
                "Write to another disk, or use --limit or fewer --taps."
            )
        if needed:
            note(f"The feature cache needs {decimal(needed)} of disk. {self.folder.parent} can be deleted afterwards.")

    def missing_bytes(self, fingerprints: np.ndarray) -> int:
        return sum(int((~cache.has(fingerprints)).sum()) * cache.record.itemsize for cache in self.caches.values())

    @contextmanager
    def filling(self) -> Iterator[Add]:
        """Yields the function that runs the model on a batch, as far as the caches that lack it need."""
        with ExitStack() as stack:
            writers = {kind: stack.enter_context(cache.appending(self.device)) for kind, cache in self.caches.items()}

            def add(inputs: Inputs, fingerprints: np.ndarray, ids: np.ndarray) -> None:
                if kinds := [kind for kind, cache in self.caches.items() if not cache.has(fingerprints).all()]:
                    for rows, features in self._within_memory(inputs, kinds):
                        for kind in kinds:
                            writers[kind].add(features[kind], fingerprints[rows], ids[rows])

            yield add
        self._index()

    def _within_memory(self, inputs: Inputs, kinds: list[str]) -> Iterator[tuple[slice, dict[str, Tensor]]]:
        """The features of a batch, in smaller parts from the first time that the device runs out of memory."""
        start, count = 0, len(inputs[0])
        while start < count:
            rows = slice(start, min(count, start + self._largest_batch))
            try:
                # A copy, since a model may overwrite its input before it fails.
                features = self.extractor(tuple(tensor[rows].clone() for tensor in inputs), kinds)
            except RuntimeError as error:
                self._largest_batch = halved(rows.stop - start, error)
            else:
                yield rows, features
                start = rows.stop
