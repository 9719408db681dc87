"""Any table, whole or a chunk at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from layerlens.errors import LayerlensError
from layerlens.files.access import reading
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.delimited import delimited_chunks
from layerlens.tabular.json_lines import json_lines_chunks
from layerlens.tabular.parquet import parquet_chunks
from layerlens.tabular.text import format_suffix

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = DELIMITED_SUFFIXES + JSON_LINES_SUFFIXES + PARQUET_SUFFIXES


def is_table(path: str | Path) -> bool:
    """By its name alone. Text may be compressed, as in a.csv.gz."""
    return format_suffix(Path(path)) in TABLE_SUFFIXES


def read_table(path: str | Path, named: Iterable[str] = (), *, header: bool = True) -> pd.DataFrame:
    """The whole table. Cells of text formats stay text as typed, blanks are missing, and empty rows are left out.

    Parameters
    ----------
    path : CSV or other delimited text, JSON lines, or Parquet.
    named : column names that the user gave, which help to find the header below a title.
    header : False reads the first row of delimited text as data, and names the columns "0", "1" and so on.

    Returns
    -------
    A frame whose index is each row's line in the file, or its row number in Parquet.
    An index that pandas wrote without a name is the column `names.ROW_INDEX`.
    """
    return joined(list(read_chunks(path, named, header=header))).frame()


def read_chunks(
    path: str | Path, named: Iterable[str] = (), *, header: bool = True, numeric: Iterable[str] = ()
) -> Iterator[Chunk]:
    """As `read_table`, but a few megabytes at a time. There is at least one chunk, and none is empty.

    The `numeric` columns of delimited text come as float32, which is faster, in each chunk where all are plain numbers.
    """
    path = Path(path)
    if not path.exists():
        raise LayerlensError(f"There is no file at {path}.")
    if format_suffix(path) in PARQUET_SUFFIXES:
        chunks = parquet_chunks(path)
    elif format_suffix(path) in JSON_LINES_SUFFIXES:
        chunks = json_lines_chunks(path)
    else:
        chunks = delimited_chunks(path, named, header, set(numeric))
    chunks = (chunk for chunk in chunks if len(chunk.cells))
    if (first := next(chunks, None)) is None:
        raise LayerlensError(f"{path} has no rows below its header.")
    name, count = Counter(first.cells.column_names).most_common(1)[0]
    if count > 1:
        raise LayerlensError(f"{path} has {count} columns named `{name}`. Rename or remove all but one.")
    yield first
    yield from chunks


def joined(chunks: Sequence[Chunk]) -> Chunk:
    with reading(chunks[0].file):
        cells = pa.concat_tables([chunk.cells for chunk in chunks], promote_options="permissive")
    return replace(chunks[0], cells=cells, numbers=np.concatenate([chunk.numbers for chunk in chunks]))
