"""Whole-file reads and atomic writes, with errors that name the file."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import SafetensorError

from layerlens.errors import LayerlensError

CHECKSUM = "checksum"


class Damaged(LayerlensError):
    """A file is missing, or does not hold what was written."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except LayerlensError:
        raise
    except FileNotFoundError as error:
        raise Damaged(f"{path} is missing. Restore it, or make it again.") from error
    except (OSError, ValueError, pa.ArrowException, SafetensorError) as error:
        raise Damaged(f"Cannot read {path}, which is damaged or of another kind: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` only if the block finishes."""
    # pandas and pyarrow skip names that start with a dot, so a reader never meets half a part.
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise LayerlensError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


def discard_half_written(folder: Path, pattern: str) -> None:
    """What killed writers left of the files that match `pattern`. Only for the holder of their lock."""
    for temporary in folder.glob(f".{pattern}.[0-9]*.tmp"):
        temporary.unlink()


def in_the_way(path: Path, remedy: str = "Move it.") -> LayerlensError:
    return LayerlensError(f"{path} is in the way: it was not written by layerlens, or has changed since. {remedy}")


def write_bytes(content: bytes, path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_json(content: Any, path: Path) -> None:
    write_bytes((json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode(), path)


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def write_document(content: dict[str, Any], path: Path, kind: str, version: int) -> None:
    """JSON that names its format, and carries a checksum."""
    stored = json.loads(json.dumps({"format": kind, "version": version, **content}))
    write_json(stored | {CHECKSUM: digest(stored)}, path)


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict) or stored.get("format") != kind:
        raise LayerlensError(f"{path} was not written by layerlens as a {kind.removeprefix('layerlens-')}.")
    require_known_version(stored.get("version", 0), version, path)
    if CHECKSUM in stored:
        require_checksum(stored.pop(CHECKSUM), digest(stored), path)
    return stored


def parquet_bytes(table: pa.Table) -> bytes:
    repetitive = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    stream = pa.BufferOutputStream()
    pq.write_table(table, stream, use_dictionary=repetitive)
    return stream.getvalue().to_pybytes()


def write_parquet(table: pa.Table, path: Path) -> None:
    write_bytes(parquet_bytes(table), path)


def require_unused_name(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise LayerlensError(f"{path} exists. Choose another name, or pass --overwrite to replace it.")


def require_result_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() in (".csv", ".tsv", ".txt", ".json", ".xlsx"):
        raise LayerlensError(
            f"The result is Parquet, so name it {path.with_suffix('.parquet')}. pandas can convert it."
        )
    require_unused_name(path, overwrite)


def write_result(frame: Any, path: Path, overwrite: bool) -> None:
    """A DataFrame that the user asked for by name, as Parquet."""
    require_result_path(path, overwrite)
    write_parquet(pa.Table.from_pandas(frame, preserve_index=False), path)


def read_parquet(path: Path, columns: list[str] | None = None, crc: int | None = None) -> pa.Table:
    """`crc` is the whole file's. Without one, Parquet's page checksums are checked, where the file has them."""
    with reading(path):
        content = path.read_bytes()
        if crc is not None:
            require_checksum(crc, zlib.crc32(content), path)
        return pq.ParquetFile(pa.py_buffer(content), page_checksum_verification=crc is None).read(columns)


def digest(*parts: Any) -> str:
    """A short hash of JSON values, arrays and bytes."""
    total = hashlib.sha256()
    for part in parts:
        if hasattr(part, "dtype"):
            total.update(np.ascontiguousarray(part).data)
        else:
            total.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode())
    return total.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with reading(path):
        return digest(path.read_bytes())


def require_checksum(stored: object, found: object, path: Path) -> None:
    if stored != found:
        raise Damaged(f"{path} is damaged or was edited, and fails its checksum. Restore it, or make it again.")


def require_known_version(found: int, known: int, path: Path) -> None:
    if found > known:
        raise LayerlensError(
            f"{path} has format version {found}, but this layerlens reads up to {known}. Upgrade layerlens."
        )
