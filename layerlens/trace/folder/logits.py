"""RUN/logits: raw float32 logits. A row group holds every layer of a few samples of one split."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from layerlens.analysis.parallel import spans
from layerlens.errors import LayerlensError
from layerlens.files.access import Damaged, reading, replacing
from layerlens.trace.folder.manifest import KEYS, require_rows

BLOCK_VALUES = 1 << 21
BLOCK_SAMPLES = 2048
BLOCKS_PER_PART = 16
# pyarrow starts a new page after this many rows.
PAGE_ROWS = 20_000
SUMS = b"layerlens-sums"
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
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": ["sample_id", "layer"]}
    plain |= {"data_page_size": 1 << 30, "write_batch_size": 1 << 16, "write_page_checksum": True}
    with replacing(path) as temporary, pq.ParquetWriter(temporary, schema, **plain) as writer:
        sums = []
        for block, logits in blocks:
            group = _row_group(ids.take(block.rows), logits, schema)
            writer.write_table(group, row_group_size=len(group))
            sums.append(_word_sum(logits))
        writer.add_key_value_metadata({SUMS: " ".join(sums)})


def _word_sum(logits: np.ndarray) -> str:
    return str(logits.view(np.uint32).sum(dtype=np.uint32))


def _row_group(ids: pa.Array, logits: np.ndarray, schema: pa.Schema) -> pa.Table:
    layers, samples, classes = logits.shape
    offsets = np.arange(layers * samples + 1, dtype=np.int32) * classes
    columns = [
        pa.concat_arrays([ids] * layers),
        np.repeat(np.arange(layers, dtype=np.int32), samples),
        pa.ListArray.from_arrays(offsets, logits.ravel(), LOGITS.type),
    ]
    return pa.table(columns, schema=schema)


def open_logits(
    run: Path, parts: Iterable[str], ids: pa.ChunkedArray, split: np.ndarray, layers: int, classes: int
) -> tuple[Block, ...]:
    blocks = []
    for name in SPLITS:
        rows, start = np.flatnonzero(split == name), 0
        for part in (_Part(run / part, ids, layers, classes) for part in parts if Path(part).name.startswith(name)):
            for group in range(part.metadata.num_row_groups):
                count = part.metadata.row_group(group).num_rows // layers
                its_rows = rows[start : start + count]
                blocks.append(Block(name, its_rows, partial(part.read, group, its_rows)))
                start += count
        if start != len(rows):
            files = ", ".join(part for part in parts if Path(part).name.startswith(name))
            raise Damaged(f"{run} has {len(rows):,} {name} samples, but there are {start:,} in {files}.")
    return tuple(blocks)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class _Part:
    def __init__(self, path: Path, ids: pa.ChunkedArray, layers: int, classes: int) -> None:
        self.path, self.ids, self.layers, self.classes = path, ids, layers, classes
        with reading(path):
            self.metadata, self.identity = pq.read_metadata(path), _identity(path)
            self.sums = (self.metadata.metadata or {}).get(SUMS, b"").decode().split()

    def read(self, group: int, rows: np.ndarray) -> np.ndarray:
        shape = (self.layers, len(rows), self.classes)
        with reading(self.path):
            if _identity(self.path) != self.identity:
                raise LayerlensError(f"{self.path} has changed since the run was loaded. Load it again.")
            with pq.ParquetFile(self.path, metadata=self.metadata, page_checksum_verification=True) as parquet:
                keys = parquet.read_row_group(group, KEYS, use_threads=False)
            layer = np.repeat(np.arange(self.layers), len(rows))
            require_rows(keys, self.ids.take(np.tile(rows, self.layers)), layer, self.path)
            values = self._tail(group, prod(shape))
            return (self._decoded(group) if values is None else values).reshape(shape)

    def _tail(self, group: int, count: int) -> np.ndarray | None:
        """A row group in one plain page ends with its floats, and copying those is five times faster than decoding.

        Their recorded sum shows whether that holds, and whether they are undamaged.
        """
        column = self.metadata.row_group(group).column(2)
        start = column.data_page_offset + column.total_compressed_size - 4 * count
        if group >= len(self.sums) or start < 0:
            return None
        values = np.fromfile(self.path, np.float32, count, offset=start)
        return values if _word_sum(values) == self.sums[group] else None

    def _decoded(self, group: int) -> np.ndarray:
        with pq.ParquetFile(self.path, metadata=self.metadata, page_checksum_verification=True) as parquet:
            return (
                parquet.read_row_group(group, [LOGITS.name], use_threads=False).column(0).chunk(0).flatten().to_numpy()
            )
