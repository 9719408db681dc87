"""The caches that one extraction fills together: pooled features, and the grids that strong heads read."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from layerlens.errors import LayerlensError
from layerlens.extract.cache import FeatureCache
from layerlens.extract.extractor import GRIDS, POOLED, Extractor
from layerlens.networks.entry import Inputs
from layerlens.progress import note
from layerlens.store.files import digest

# Takes a batch's inputs, its samples' fingerprints and their ids.
Add = Callable[[Inputs, np.ndarray, np.ndarray], None]


class FeatureStore:
    def __init__(self, folder: Path, extractor: Extractor) -> None:
        self.folder, self.extractor = folder, extractor
        self.caches = {POOLED: FeatureCache(folder, extractor.names, extractor.widths, np.float32)}
        if grids := extractor.grids:
            names, widths = [extractor.names[tap] for tap in grids], [int(np.prod(grid)) for grid in grids.values()]
            self.caches[GRIDS] = FeatureCache(
                folder / f"grids-{digest(list(grids.items()))}", names, widths, np.float16
            )

    def has(self, fingerprints: np.ndarray) -> np.ndarray:
        return np.all([cache.has(fingerprints) for cache in self.caches.values()], axis=0)

    def read(self, tap: int, fingerprints: np.ndarray) -> Tensor:
        """What the head on `tap` takes. One past the last tap is the model's own classifier."""
        if tap in self.extractor.grids:
            return self.caches[GRIDS].read(list(self.extractor.grids).index(tap), fingerprints)
        return self.caches[POOLED].read(tap, fingerprints)

    def bytes_per_sample(self) -> int:
        return sum(cache.record.itemsize for cache in self.caches.values())

    def reserve(self, needed: int) -> None:
        """Say how much disk is about to be used, and refuse if it is not there."""
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise LayerlensError(
                f"The feature cache needs {needed / 1e9:,.1f} GB, but {self.folder} has {free / 1e9:,.1f} GB free. "
                "Write to another disk, or use --limit or fewer --taps."
            )
        if needed:
            size = f"{needed / 1e9:,.1f} GB" if needed >= 1e8 else f"{needed / 1e6:,.1f} MB"
            note(f"The feature cache needs {size} of disk. {self.folder.parent} can be deleted afterwards.")

    def missing_bytes(self, fingerprints: np.ndarray) -> int:
        return sum(int((~cache.has(fingerprints)).sum()) * cache.record.itemsize for cache in self.caches.values())

    @contextmanager
    def filling(self) -> Iterator[Add]:
        """Yields the function that runs the backbone on a batch, as far as the caches that lack it need."""
        with ExitStack() as stack:
            device = self.extractor.device
            writers = {kind: stack.enter_context(cache.appending(device)) for kind, cache in self.caches.items()}

            def add(inputs: Inputs, fingerprints: np.ndarray, ids: np.ndarray) -> None:
                if kinds := [kind for kind, cache in self.caches.items() if not cache.has(fingerprints).all()]:
                    for kind, rows in self.extractor(inputs, kinds).items():
                        writers[kind].add(rows, fingerprints, ids)

            yield add
