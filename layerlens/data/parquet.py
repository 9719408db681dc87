"""Parquet data sets: images as Hugging Face `datasets` writes them, or tables of numeric features."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from layerlens.data.answers import Answers, no_answers
from layerlens.data.features import feature_columns, require_columns, row_ids
from layerlens.data.source import Record, Source
from layerlens.errors import LayerlensError
from layerlens.files.access import reading

READ_ROWS = 256


def open_parquet(root: Path, files: Sequence[str], answers: Answers, columns: list[str] | None) -> Source:
    """`files` are the shards of one table, relative to `root`. `columns` are by default all that are numeric."""
    paths = [root / file for file in files]
    schema = _schema(paths[0])
    declared = _declared_classes(schema)
    answer = answers.column(schema.names, paths[0], list(declared))
    images = [field.name for field in schema if _is_image(field.type)]
    if len(images) > 1:
        raise LayerlensError(f"{paths[0]} has several image columns ({', '.join(images)}). Keep one.")
    inputs = images or columns or feature_columns(schema.names, _numeric_columns(schema), answer, answers, paths[0])
    kept, shards, kept_shards = list(set(answers.kept.required(schema.names, paths[0]).values())), [], []
    for path in paths:
        with reading(path), pq.ParquetFile(path) as parquet:
            require_columns([*inputs, answer, *kept], parquet.schema_arrow.names, path)
            kept_shards.append(parquet.read(kept).to_pandas(ignore_metadata=True, integer_object_nulls=True))
            if answer:
                shards.append(parquet.read([answer]).column(0).to_pandas().rename(answer))
            else:
                shards.append(no_answers(parquet.metadata.num_rows))
    counts = [len(shard) for shard in shards]
    if not sum(counts):
        raise LayerlensError(f"{paths[0]} holds no rows.")
    labels, classes = answers.read(pd.concat(shards, ignore_index=True), declared.get(answer or ""))
    source = Source(
        name=str(paths[0]),
        kind="images" if images else "features",
        ids=row_ids(files, counts),
        labels=labels,
        classes=classes,
        read_rows=partial(_read_rows, paths, counts, inputs),
        rows=np.arange(sum(counts)),
        columns=None if images else inputs,
    )
    return source.keeping(answers.kept.taken(pd.concat(kept_shards, ignore_index=True), paths[0]), answers.kept.group)


def declared_classes_of(file: Path) -> dict[str, list[str]]:
    return _declared_classes(_schema(file))


def holds_inputs(file: Path) -> bool:
    """Whether the file has images or measurements of its own, and so is more than a list of image files."""
    schema = _schema(file)
    if any(_is_image(field.type) for field in schema):
        return True
    measurements = [name for name in _numeric_columns(schema) if not pa.types.is_integer(schema.field(name).type)]
    return file.stem != "metadata" and bool(set(measurements) - set(Answers().fitting(measurements)))


def _schema(file: Path) -> pa.Schema:
    with reading(file):
        return pq.read_schema(file)


def _is_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _numeric_columns(schema: pa.Schema) -> list[str]:
    def is_numeric(kind: pa.DataType) -> bool:
        kind = kind.value_type if pa.types.is_nested(kind) and hasattr(kind, "value_type") else kind
        return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)

    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return [field.name for field in schema if is_numeric(field.type) and field.name not in index]


def _declared_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """The class names that `datasets` stores, by column."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    features = info.get("features", {})
    described = {name: features[name] for name in schema.names if isinstance(features.get(name), dict)}
    return {name: feature["names"] for name, feature in described.items() if feature.get("names")}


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
