"""RUN/features: pooled features by sample fingerprint, so that no sample passes through the backbone twice."""

import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from tokenize import TokenError

import numpy as np
import torch
from torch import Tensor

from layerlens.devices import synchronise
from layerlens.errors import LayerlensError
from layerlens.files.access import Damaged, reading, replacing
from layerlens.progress import note

SHARD_BYTES = 64 << 20
SHARD_SECONDS = 3.0


def _name_of(records: np.ndarray) -> str:
    """Its first sample tells a shard from the others, and its checksum shows damage."""
    return f"shard-{int(records['fingerprint'][0]) % 2**64:016x}-{zlib.crc32(records.view(np.uint8).data):08x}.npy"


def _open(shard: Path) -> np.memmap:
    """Never from a worker: the header goes through Python's parser, which two threads at once can break in 3.11."""
    with reading(shard):
        return np.load(shard, mmap_mode="r", max_header_size=1 << 20)


class FeatureCache:
    """Shards are NumPy record arrays: a fingerprint, then one field of `widths[i]` floats per column."""

    def __init__(self, folder: Path, names: Sequence[str], widths: Sequence[int], dtype: type) -> None:
        self.folder, self.names, self.widths, self.dtype = folder, names, widths, dtype
        columns = [(f"column{index}", dtype, (width,)) for index, width in enumerate(widths)]
        self.record = np.dtype([("fingerprint", np.int64), *columns])
        self._shards = self._listed()

    def _listed(self) -> list[Path]:
        return sorted(self.folder.glob("shard-*.npy"))

    def index(self) -> None:
        self._shards = self._listed()
        found, self._offsets = [], []
        for records in map(_open, self._shards):
            found.append(np.array(records["fingerprint"]))
            self._offsets.append(records.offset)
        self._starts = np.cumsum([0, *map(len, found)])
        self._sorted, self._places = np.unique(np.concatenate([np.empty(0, np.int64), *found]), return_index=True)

    def discard_damaged(self, share: slice) -> None:
        """Of a `share` of the shards. Their samples are then missing, and so are computed again."""

        def is_whole(shard: Path) -> bool:
            try:
                return (records := _open(shard)).dtype == self.record and _name_of(records) == shard.name
            except (Damaged, SyntaxError, TokenError, EOFError, TypeError):
                return False

        for shard in self._shards[share]:
            if not is_whole(shard):
                note(f"{shard} is damaged, so its features will be computed again.")
                shard.unlink()

    def has(self, fingerprints: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._sorted, fingerprints, "right") > np.searchsorted(self._sorted, fingerprints)

    def read(self, column: int, fingerprints: np.ndarray) -> Tensor:
        if not self.has(fingerprints).all():
            raise LayerlensError(f"{self.folder} lacks the features of some samples. Run the same command again.")
        places = self._places[np.searchsorted(self._sorted, fingerprints)]
        shard_of = np.searchsorted(self._starts, places, side="right") - 1
        features: np.ndarray = np.empty((len(places), self.widths[column]), self.dtype)
        for shard in np.unique(shard_of):
            here = np.flatnonzero(shard_of == shard)
            with reading(self._shards[shard]):
                records = np.memmap(self._shards[shard], self.record, "r", self._offsets[shard])
            features[here] = records[f"column{column}"][places[here] - self._starts[shard]]
        return torch.from_numpy(features)

    @contextmanager
    def appending(self, device: torch.device) -> Iterator["ShardWriter"]:
        """What has been added is kept even if the block fails."""
        writer = ShardWriter(self, device)
        try:
            yield writer
        finally:
            writer.flush()


class ShardWriter:
    """Collects rows in one buffer: small tensors kept between large activations would fragment the heap."""

    def __init__(self, cache: FeatureCache, device: torch.device) -> None:
        self.cache, self.device = cache, device
        self.buffer = torch.empty(0, sum(cache.widths))
        self.fingerprints: list[int] = []
        self.ids: list[object] = []
        self.flushed = monotonic()

    def add(self, features: Tensor, fingerprints: np.ndarray, ids: np.ndarray) -> None:
        if len(self.ids) + len(features) > len(self.buffer):
            self.flush()
            if len(features) > len(self.buffer):
                batches = max(1, SHARD_BYTES // features.nbytes)
                shape = (batches * len(features), features.shape[1])
                self.buffer = torch.empty(shape, dtype=features.dtype, pin_memory=features.is_cuda)
        self.buffer[len(self.ids) : len(self.ids) + len(features)].copy_(features, non_blocking=features.is_cuda)
        self.fingerprints += fingerprints.tolist()
        self.ids += ids.tolist()
        if monotonic() - self.flushed > SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        ids, fingerprints, self.ids, self.fingerprints = self.ids, self.fingerprints, [], []
        self.flushed = monotonic()
        if not ids:
            return
        synchronise(self.device)
        rows, ends = self.buffer[: len(ids)].numpy(), np.cumsum(self.cache.widths)
        if not self.buffer[: len(ids)].amax() < np.inf:
            sample, position = np.argwhere(~(rows < np.inf))[0]
            layer = self.cache.names[np.searchsorted(ends, position, side="right")]
            raise LayerlensError(
                f"The model gave NaN or infinity for sample {ids[sample]} at layer {layer}. "
                "Check that sample and the weights; in float16, try --precision bfloat16."
            )
        records = np.rec.fromarrays([fingerprints, *np.split(rows, ends[:-1], axis=1)], dtype=self.cache.record)
        # Saving straight to a file, NumPy does not say why a write failed.
        np.save(content := io.BytesIO(), records)
        with replacing(self.cache.folder / _name_of(records)) as temporary:
            temporary.write_bytes(content.getbuffer())
