"""Parquet as pandas, Polars or Spark writes it: one file, or a folder of them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from layerlens.files.access import reading
from layerlens.files.mapped import CHUNK_VALUES
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.names import ROW_INDEX


def parquet_chunks(path: Path) -> Iterator[Chunk]:
    """pandas' index, and the values that are only in the names of folders, become columns."""
    with reading(path):
        start = 0
        for part in ds.dataset(path, partitioning="hive").get_fragments():
            in_folder_names = ds.get_partition_keys(part.partition_expression)
            for cells in _tables(part.path):
                for name, value in in_folder_names.items():
                    if name not in cells.column_names:
                        cells = cells.append_column(name, pa.repeat(value, len(cells)))
                yield Chunk(cells, start + np.arange(len(cells)), path, "Row")
                start += len(cells)


def _tables(part: str) -> Iterator[pa.Table]:
    with pq.ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as parquet:
        if not parquet.metadata.num_rows:
            return
        first = parquet.metadata.row_group(0)
        values = sum(first.column(at).num_values for at in range(first.num_columns))
        # pandas stores an index of evenly spaced numbers as only its start and step.
        indices = (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        ranges = [index for index in indices if isinstance(index, dict) and _says_something(index, parquet)]
        start = 0
        for batch in parquet.iter_batches(1 + CHUNK_VALUES * first.num_rows // max(values, 1)):
            names = [ROW_INDEX if name == "__index_level_0__" else name for name in batch.schema.names]
            columns = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
            for index in ranges:
                if (name := str(index["name"] or ROW_INDEX)) not in names:
                    names.append(name)
                    columns.append(index["start"] + index["step"] * (start + np.arange(len(batch))))
            yield pa.table(columns, names=names)
            start += len(batch)


def _says_something(index: dict, parquet: pq.ParquetFile) -> bool:
    is_current = len(range(index["start"], index["stop"], index["step"])) == parquet.metadata.num_rows
    return is_current and (index["name"] is not None or index["step"] != 1)
