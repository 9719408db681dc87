"""JSON lines: one object per row. Numbers stay text as typed, as in a CSV."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from layerlens.errors import LayerlensError
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.text import open_text

CHUNK_CHARACTERS = 2 << 20
AS_TYPED = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def json_lines_chunks(path: Path) -> Iterator[Chunk]:
    """A chunk has the columns of all the rows so far."""
    names: dict[str, None] = {}
    above = 0
    with open_text(path) as text:
        while lines := text.readlines(CHUNK_CHARACTERS):
            rows = {number: _row(line, number, path) for number, line in enumerate(lines, above + 1) if line.strip()}
            names.update((name, None) for row in rows.values() for name in row)
            columns = {name: pa.array([row.get(name) for row in rows.values()], pa.string()) for name in names}
            yield Chunk(pa.table(columns), np.array(list(rows), int), path)
            above += len(lines)


def _row(line: str, number: int, path: Path) -> dict[str, str | None]:
    try:
        content = AS_TYPED.decode(line)
    except (json.JSONDecodeError, RecursionError) as error:
        raise LayerlensError(f"Line {number} of {path} is not JSON: {getattr(error, 'msg', error)}.") from error
    if not isinstance(content, dict):
        raise LayerlensError(f'Line {number} of {path} must be an object, such as {{"label": 1}}.')
    return dict(_cells(content))


def _cells(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str | None]]:
    for name, value in content.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield prefix + name, f"[{', '.join(map(str, value))}]"
        else:
            yield prefix + name, None if value is None or not str(value).strip() else str(value)
