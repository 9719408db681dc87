"""RUN/logits: raw float32 logits. A row group holds every layer of a few samples of one split."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from layerlens.analysis.parallel import spans
from layerlens.errors import LayerlensError
from layerlens.files.access import Damaged, reading, replacing, require_checksum
from layerlens.trace.folder.manifest import KEYS, require_rows

BLOCK_VALUES = 1 << 21
BLOCK_SAMPLES = 2048
BLOCKS_PER_PART = 16
# pyarrow starts a new page after this many rows.
PAGE_ROWS = 20_000
ONE_PLAIN_PAGE = {
    "compression": "none",
    "use_dictionary": False,
    "write_statistics": KEYS,
    "data_page_size": 1 << 30,
    "write_batch_size": 1 << 16,
}
SPLITS = ("cal", "test")

LOGITS = pa.field("logits", pa.list_(pa.field("element", pa.float32(), nullable=False)), nullable=False)


@dataclass(frozen=True)
class Block:
    """`read` gives the float32 logits, (layers, samples, classes), of the samples at the trace's `rows`."""

    split: str
    rows: np.ndarray
    read: Callable[[], np.ndarray]


def blocks_over(
    split: np.ndarray, layers: int, classes: int, read: Callable[[np.ndarray], np.ndarray]
) -> tuple[Block, ...]:
    """Blocks of bounded size, given a function from row numbers to their logits."""
    step = min(BLOCK_VALUES // (layers * classes), (PAGE_ROWS - 1) // layers, BLOCK_SAMPLES)
    by_split = {name: np.flatnonzero(split == name) for name in SPLITS}
    return tuple(
        Block(name, rows[span], partial(read, rows[span]))
        for name, rows in by_split.items()
        for span in spans(len(rows), step)
    )


def blocks_at(blocks: Sequence[Block], rows: np.ndarray) -> tuple[Block, ...]:
    """The blocks of a trace that has only the samples at these ascending `rows`."""

    def read(block: Block, kept: np.ndarray) -> np.ndarray:
        return block.read().compress(kept, axis=1)

    places = [np.searchsorted(rows, block.rows).clip(max=len(rows) - 1) for block in blocks]
    return tuple(
        Block(block.split, place[kept], partial(read, block, kept))
        for block, place in zip(blocks, places, strict=True)
        if (kept := rows[place] == block.rows).any()
    )


def parts_of(blocks: Sequence[Block]) -> dict[str, list[Block]]:
    """The blocks of each file, by its path in the run."""
    by_split = {name: [block for block in blocks if block.split == name] for name in SPLITS}
    return {
        f"logits/{name}-{number:05}.parquet": of_split[span]
        for name, of_split in by_split.items()
        for number, span in enumerate(spans(len(of_split), BLOCKS_PER_PART))
    }


def write_logits(path: Path, ids: pa.Array, blocks: Iterable[tuple[Block, np.ndarray]]) -> None:
    schema = pa.schema([("sample_id", ids.type), ("layer", pa.int32()), LOGITS])
    with replacing(path) as temporary, pq.ParquetWriter(temporary, schema, **ONE_PLAIN_PAGE) as writer:
        for block, logits in blocks:
            group = _row_group(ids.take(block.rows), logits, schema)
            writer.write_table(group, row_group_size=len(group))


def _row_group(ids: pa.Array, logits: np.ndarray, schema: pa.Schema) -> pa.Table:
    layers, samples, classes = logits.shape
    offsets = np.arange(layers * samples + 1, dtype=np.int32) * classes
    columns = [
        pa.concat_arrays([ids] * layers),
        np.repeat(np.arange(layers, dtype=np.int32), samples),
        pa.ListArray.from_arrays(offsets, logits.ravel(), LOGITS.type),
    ]
    return pa.table(columns, schema=schema)


def open_logits(run: Path, manifest: dict[str, Any], ids: pa.ChunkedArray, split: np.ndarray) -> tuple[Block, ...]:
    blocks = []
    for name in SPLITS:
        rows, start = np.flatnonzero(split == name), 0
        files = [file for file in manifest["parts"]["logits"] if Path(file).name.startswith(name)]
        for part in (_Part(run, file, manifest, ids) for file in files):
            for group in range(part.metadata.num_row_groups):
                count = part.metadata.row_group(group).num_rows // part.layers
                its_rows = rows[start : start + count]
                blocks.append(Block(name, its_rows, partial(part.read, group, its_rows)))
                start += count
        if start != len(rows):
            raise Damaged(f"{run} has {len(rows):,} {name} samples, but there are {start:,} in {', '.join(files)}.")
    return tuple(blocks)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class _Part:
    """One file of logits. A run from version 1 has no `crcs` for it, but has Parquet's page checksums."""

    def __init__(self, run: Path, name: str, manifest: dict[str, Any], ids: pa.ChunkedArray) -> None:
        self.path, self.ids, self.crcs = run / name, ids, manifest.get("crcs", {}).get(name)
        self.layers, self.classes = len(manifest["layers"]), len(manifest["classes"])
        self.verified: set[int] = set()
        with reading(self.path):
            self.metadata, self.identity = pq.read_metadata(self.path), _identity(self.path)

    def read(self, group: int, rows: np.ndarray) -> np.ndarray:
        shape = (self.layers, len(rows), self.classes)
        with reading(self.path):
            if _identity(self.path) != self.identity:
                raise LayerlensError(f"{self.path} has changed since the run was loaded. Load it again.")
            if self.crcs and group < len(self.crcs):
                values = self._copied(group, prod(shape))
                if group in self.verified or zlib.crc32(values.data) == self.crcs[group]:
                    self.verified.add(group)
                    return values.reshape(shape)
            return self._decoded(group, rows).reshape(shape)

    def _copied(self, group: int, count: int) -> np.ndarray:
        """A row group in one plain page ends with its floats, and copying those is three times faster than decoding."""
        column = self.metadata.row_group(group).column(self.metadata.num_columns - 1)
        start = column.data_page_offset + column.total_compressed_size - 4 * count
        return np.fromfile(self.path, np.float32, count, offset=max(start, 0))

    def _decoded(self, group: int, rows: np.ndarray) -> np.ndarray:
        with pq.ParquetFile(self.path, metadata=self.metadata, page_checksum_verification=True) as parquet:
            table = parquet.read_row_group(group, [*KEYS, LOGITS.name], use_threads=False)
        layer = np.repeat(np.arange(self.layers), len(rows))
        require_rows(table, self.ids.take(np.tile(rows, self.layers)), layer, self.path)
        values = table[LOGITS.name].chunk(0).flatten().to_numpy()
        if self.crcs:
            require_checksum(self.crcs[group : group + 1], [zlib.crc32(values)], self.path)
        return values
