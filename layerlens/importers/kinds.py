"""The kinds of file that `import` reads, by their suffix."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from layerlens.errors import LayerlensError
from layerlens.importers.bundles import NUMPY_SUFFIXES, TORCH_SUFFIXES
from layerlens.importers.delimited import read_delimited_chunks
from layerlens.importers.parquet import read_parquet_chunks

TEXT_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
SUFFIXES = NUMPY_SUFFIXES + TORCH_SUFFIXES + PARQUET_SUFFIXES + TEXT_SUFFIXES


def suffix_of(file: Path) -> str:
    if not file.exists():
        raise LayerlensError(f"There is no file at {file}.")
    if (suffix := file.suffix.lower()) not in SUFFIXES:
        raise LayerlensError(
            f"Cannot import {file}: expected {', '.join(SUFFIXES)}. A pickle is never loaded, since it could run code. "
            "Load it yourself, and save it with numpy.savez(file, logits=..., labels=...)."
        )
    return suffix


def table_chunks(file: Path, keys: Mapping[str, str]) -> Iterator[pd.DataFrame]:
    is_text = file.suffix.lower() in TEXT_SUFFIXES
    return read_delimited_chunks(file, keys.values()) if is_text else read_parquet_chunks(file)
