"""The cells of a table as numbers, lists of numbers, or ids, once their role is known."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layerlens.errors import LayerlensError
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.columns import distinct_texts

# Without leading zeros, so that nothing of what was typed is lost.
PLAIN_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0+)?")


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def holds_lists(column: pa.ChunkedArray) -> bool:
    first = column[0].as_py()
    return isinstance(first, list) or (
        isinstance(first, str) and re.match(r"\[\s*([-+.\d]|inf|nan)", first) is not None
    )


def holds_plain_values(column: pa.ChunkedArray) -> bool:
    """Neither lists nor images."""
    return not (column.type.num_fields or "binary" in str(column.type) or holds_lists(column))


def as_typed(column: pa.ChunkedArray) -> np.ndarray:
    """Text stays text, and a blank is None or NaN."""
    if pa.types.is_integer(column.type) and column.null_count:
        return np.array(column.to_pylist(), object)
    if is_text(column) and not column.null_count:
        # Equal texts share one object.
        encoded = column.combine_chunks().dictionary_encode()
        return np.array(encoded.dictionary.to_pylist(), object)[encoded.indices.to_numpy()]
    return column.to_numpy()


def as_ids(values: np.ndarray) -> np.ndarray:
    """Integers if that changes none of them, and otherwise text."""
    if values.dtype.kind in "iu":
        return values
    texts, places = distinct_texts(values)
    if all(PLAIN_INTEGER.fullmatch(text) for text in texts):
        return np.array([int(text.partition(".")[0]) for text in texts])[places]
    return np.array(texts, object)[places]


def ids_in(column: pa.ChunkedArray) -> np.ndarray:
    """As `as_ids`, but much faster for a million plain integers."""
    if is_text(column) and not column.null_count and pc.max(pc.binary_length(column)).as_py() <= 15:
        with suppress(pa.ArrowInvalid):
            integers = column.cast(pa.int64())
            if integers.cast(column.type).equals(column):
                return integers.to_numpy()
    return as_ids(as_typed(column))


def numbers(chunk: Chunk, names: Sequence[str]) -> np.ndarray:
    """Of shape (rows, columns). Text may have a decimal comma or a percent sign."""
    cells = chunk.cells.select(list(names))
    if set(cells.schema.types) <= {pa.float32(), pa.float64()}:
        values = cells.combine_chunks().to_batches()[0].to_tensor(null_to_nan=True).to_numpy()
        if not np.isnan(values).any():
            return values
    values = np.empty((len(names), len(chunk.cells)))
    for row, name in zip(values, names, strict=True):
        column = chunk.cells[name]
        parsed = _parsed(column)
        if parsed is None or np.isnan(parsed).any():
            at = _first_non_number(column)
            found = "a blank" if column[at].as_py() is None else f"'{column[at].as_py()}'"
            raise LayerlensError(f"{chunk.place(at)} has {found} in `{name}`, which is not a number.")
        row[:] = parsed
    return values.T


def numbers_or_none(column: pa.ChunkedArray) -> np.ndarray | None:
    parsed = _parsed(column)
    return None if parsed is None or np.isnan(parsed).any() else parsed


def _parsed(column: pa.ChunkedArray) -> np.ndarray | None:
    with suppress(pa.ArrowException):
        return column.cast(pa.float64(), safe=False).to_numpy()
    if not is_text(column):
        return None
    text = pc.replace_substring(column, "\N{MINUS SIGN}", "-")
    if not pc.any(pc.match_substring(text, ".")).as_py():
        text = pc.replace_substring(text, ",", ".")
    with suppress(pa.ArrowException):
        values = pc.utf8_rtrim(text, "% \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}").cast(pa.float64()).to_numpy()
        return values / np.where(pc.ends_with(text, "%").fill_null(False).to_numpy(), 100, 1)
    return None


def _first_non_number(column: pa.ChunkedArray) -> int:
    """By bisection, since whether a comma is a decimal one depends on the cells above it."""
    good, bad = 0, len(column)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if numbers_or_none(column[:middle]) is None else (middle, bad)
    return good


def lists(chunk: Chunk, name: str, length: int | None = None) -> np.ndarray:
    """Of shape (rows, `length`), from lists or from text such as [1.5, 2] and [1.5 2]."""
    column = chunk.cells[name]
    complaint = f"`{name}` in {chunk.file} must hold one flat list of numbers per row, all of one length"
    try:
        if is_text(column):
            column = pc.ascii_split_whitespace(pc.ascii_trim(pc.replace_substring(column, ",", " "), "[] \n"))
        lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
        values = pc.list_flatten(column).cast(pa.float32(), safe=False).to_numpy()
    except pa.ArrowException as error:
        raise LayerlensError(f"{complaint}: {error}") from error
    length = length or max(lengths[0], 1)
    if (lengths != length).any():
        raise LayerlensError(f"{complaint}. {chunk.place(int((lengths != length).argmax()))} does not.")
    return values.reshape(-1, length)
