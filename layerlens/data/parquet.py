"""Parquet data sets: images as Hugging Face `datasets` writes them, or tables of numeric features."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from layerlens.analysis.inputs import UNLABELLED, as_labels
from layerlens.data.source import Record, Source, class_order
from layerlens.errors import LayerlensError
from layerlens.files.access import reading
from layerlens.limits import require_within_limit

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "y")
ID_COLUMNS = ("id", "sample_id", "index")
READ_ROWS = 256


def open_parquet(
    files: Sequence[Path], root: Path, label: str | None, target: str | None, columns: list[str] | None
) -> Source:
    """`label` names the class column; `target` names a numeric one instead, for regression.

    `columns` are the features to read, by default all that are numeric.
    """
    with reading(files[0]):
        schema = pq.read_schema(files[0])
    answer = _answer_column(schema, target or label, files[0])
    images = [field.name for field in schema if _is_image(field.type)]
    if len(images) > 1:
        raise LayerlensError(f"{files[0]} has several image columns ({', '.join(images)}). Keep one.")
    inputs = images or columns or _feature_columns(schema, answer, files[0])
    counts, answers = [], []
    for file in files:
        with reading(file), pq.ParquetFile(file) as parquet:
            if missing := set(filter(None, [*inputs, answer])) - set(parquet.schema_arrow.names):
                raise LayerlensError(f"{file} lacks the column {min(missing)!r}, which the other data has.")
            counts.append(parquet.metadata.num_rows)
            blank = pd.Series(UNLABELLED, range(counts[-1]))
            answers.append(parquet.read([answer]).column(0).to_pandas() if answer else blank)
    if not sum(counts):
        raise LayerlensError(f"{files[0]} holds no rows.")
    values = pd.concat(answers, ignore_index=True)
    labels, classes = (_targets(values, target), None) if target else _labels(values, _names(schema, answer))
    names = [file.relative_to(root).as_posix() for file in files]
    ids = [f"{name}#{row}" for name, count in zip(names, counts, strict=True) for row in range(count)]
    return Source(
        name=str(files[0]),
        kind="images" if images else "features",
        ids=np.array(ids, object),
        labels=labels,
        classes=classes,
        read_rows=partial(_read_rows, files, counts, inputs),
        rows=np.arange(len(ids)),
        columns=None if images else inputs,
    )


def _is_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _answer_column(schema: pa.Schema, wanted: str | None, file: Path) -> str | None:
    if wanted in schema.names:
        return wanted
    found = [name for name in schema.names if name.lower() in ((wanted.lower(),) if wanted else LABEL_COLUMNS)]
    if not wanted and not found:
        found = [name for name in schema.names if _names(schema, name)]
    if len(found) > 1 or (wanted and not found):
        raise LayerlensError(
            f"Cannot tell which column of {file} holds the answers{f': none is {wanted!r}' if wanted else ''}. "
            f"Name one of {', '.join(schema.names)} with --label, or with --target for regression."
        )
    return found[0] if found else None


def _feature_columns(schema: pa.Schema, answer: str | None, file: Path) -> list[str]:
    def is_numeric(kind: pa.DataType) -> bool:
        kind = kind.value_type if pa.types.is_nested(kind) and hasattr(kind, "value_type") else kind
        return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)

    index = (schema.pandas_metadata or {}).get("index_columns", [])
    columns = [
        field.name
        for field in schema
        if is_numeric(field.type) and field.name not in (answer, *index) and field.name.lower() not in ID_COLUMNS
    ]
    if not columns:
        raise LayerlensError(f"{file} has no image column and no numeric features, only {', '.join(schema.names)}.")
    return columns


def _names(schema: pa.Schema, column: str | None) -> list[str] | None:
    info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    feature = info.get("features", {}).get(column)
    return feature.get("names") if isinstance(feature, dict) else None


def _labels(values: pd.Series, names: list[str] | None) -> tuple[np.ndarray, tuple[str, ...]]:
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object).infer_objects()
    if not pd.api.types.is_numeric_dtype(values):
        text = values.map(str, na_action="ignore")
        classes = class_order(set(text.dropna()))
        return pd.Index(classes).get_indexer(text).astype(np.int64), classes
    labels = as_labels(values.to_numpy(float, na_value=np.nan), None, len(names) if names else None)
    require_within_limit("classes", int(labels.max()) + 1)
    return labels, tuple(names or map(str, range(labels.max() + 1)))


def _targets(values: pd.Series, name: str) -> np.ndarray:
    if not pd.api.types.is_numeric_dtype(values) or np.isinf(values).any():
        raise LayerlensError(f"The target column {name!r} must hold finite numbers. For classes, use --label.")
    return values.to_numpy(float, na_value=np.nan)


def _read_rows(files: Sequence[Path], counts: list[int], columns: list[str], rows: np.ndarray) -> Iterator[Record]:
    for file, start, count in zip(files, np.cumsum([0, *counts]), counts, strict=False):
        if len(wanted := _within(rows, start, count)):
            with reading(file), pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
                for batch in _batches(parquet, columns, wanted):
                    yield from _records(batch, file.parent)


def _within(rows: np.ndarray, start: int, count: int) -> np.ndarray:
    return rows[slice(*np.searchsorted(rows, [start, start + count]))] - start


def _batches(parquet: pq.ParquetFile, columns: list[str], rows: np.ndarray) -> Iterator[pa.RecordBatch]:
    start = 0
    for group in range(parquet.num_row_groups):
        count = parquet.metadata.row_group(group).num_rows
        if len(wanted := _within(rows, start, count)):
            seen = 0
            for batch in parquet.iter_batches(READ_ROWS, [group], columns, use_threads=False):
                yield batch.select(columns).take(_within(wanted, seen, len(batch)))
                seen += len(batch)
        start += count


def _records(batch: pa.RecordBatch, folder: Path) -> Iterator[Record]:
    if _is_image(batch.schema.types[0]):
        for image in batch.column(0).to_pylist():
            if isinstance(image, dict):
                image = image["bytes"] or (image.get("path") and folder / image["path"])
            yield image or b""
    elif len(batch):
        columns = [column.flatten() if pa.types.is_nested(column.type) else column for column in batch.columns]
        parts = [column.to_numpy(zero_copy_only=False).reshape(len(batch), -1) for column in columns]
        yield from np.concatenate(parts, axis=1, dtype=np.float32, casting="unsafe")
