"""Parquet as pandas, Polars or Spark writes it: one file, or a folder of them."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from layerlens.files.access import reading
from layerlens.files.mapped import CHUNK_VALUES


def read_parquet_chunks(file: Path) -> Iterator[pd.DataFrame]:
    """A few rows at a time, indexed by row number. A named index becomes columns."""
    with reading(file):
        data = pq.ParquetDataset(file)
        index = (data.schema.pandas_metadata or {}).get("index_columns", [])
        bulky = [field.name for field in data.schema if _is_bulky(field.type) and field.name not in index]
        # pandas restores the index, and the columns that are only in the names of folders.
        narrow = pd.read_parquet(file, columns=[name for name in data.schema.names if name not in (*bulky, *index)])
        narrow = narrow.reset_index(drop=narrow.index.names == [None]).rename(columns=str)
        start = 0
        for batch in (batch for part in data.files for batch in _batches(part, bulky)):
            # A frame with no columns may also come with no rows, so each is given its row numbers.
            rows = pd.RangeIndex(start, start + len(batch))
            wide = batch.to_pandas(ignore_metadata=True).reindex(pd.RangeIndex(len(batch))).set_axis(rows)
            yield pd.concat([narrow.reindex(rows), wide], axis=1)
            start += len(batch)


def _is_bulky(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) or pa.types.is_floating(kind)


def _batches(part: str, columns: list[str]) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as parquet:
        if parquet.metadata.num_rows:
            first = parquet.metadata.row_group(0)
            values = sum(first.column(at).num_values for at in range(first.num_columns))
            yield from parquet.iter_batches(1 + CHUNK_VALUES * first.num_rows // max(values, 1), columns=columns)
