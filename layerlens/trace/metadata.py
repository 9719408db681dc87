"""The user's own columns, such as site or age, which travel with the samples."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from layerlens.analysis.inputs import as_array, as_column
from layerlens.errors import LayerlensError

# Keeps them apart from the other columns of samples.parquet.
PREFIX = "metadata."


def as_metadata(values: Any, ids: np.ndarray) -> pd.DataFrame | None:
    """A row per sample, as it will be read back from a run. Rows go by position, or by an index of text ids."""
    if values is None:
        return None
    if isinstance(values, pa.Table):
        values = values.to_pandas()
    if isinstance(values, pd.Series):
        values = values.to_frame()
    if isinstance(values, pd.DataFrame):
        if ids.dtype == object and values.index.is_unique and pd.Index(ids).isin(values.index).all():
            values = values.loc[ids]
    elif not hasattr(values, "items"):
        raise LayerlensError(f"Expected metadata to be a DataFrame or a dict of columns, not {type(values).__name__}.")
    columns = [
        (str(name), _column(column, len(ids), f"the metadata column `{name}`")) for name, column in values.items()
    ]
    if repeated := [name for name, times in Counter(name for name, _ in columns).items() if times > 1]:
        raise LayerlensError(f"The metadata has two columns named `{repeated[0]}`. Rename one.")
    return stored_metadata(pa.table({PREFIX + name: column for name, column in columns}))


def _column(values: Any, count: int, what: str) -> pa.Array:
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        values = values.astype(object)
    column = as_column(as_array(values, keep_text=True), count, what)
    if column.dtype == object and any(isinstance(value, pd.Interval) for value in column):
        values = column = np.array([None if pd.isna(band) else str(band) for band in column], object)
    try:
        # A Series knows types that NumPy lacks, such as whole numbers with gaps.
        array = pa.array(values if isinstance(values, pd.Series) else column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        array = pa.array([None if pd.isna(value) is True else str(value) for value in column], pa.string())
    if pa.types.is_nested(array.type) or pa.types.is_binary(array.type):
        raise LayerlensError(f"Expected {what} to hold one number, date or text per sample, but it holds {array.type}.")
    return array


def with_metadata(samples: pa.Table, metadata: pd.DataFrame) -> pa.Table:
    for name, column in metadata.items():
        samples = samples.append_column(f"{PREFIX}{name}", pa.array(column, from_pandas=True))
    return samples


def stored_metadata(samples: pa.Table) -> pd.DataFrame | None:
    if not (names := [name for name in samples.column_names if name.startswith(PREFIX)]):
        return None
    columns = samples.select(names).rename_columns([name.removeprefix(PREFIX) for name in names])
    return columns.to_pandas(integer_object_nulls=True)
