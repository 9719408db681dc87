"""Arrays that stay on disk, so that they need not fit in memory."""

import mmap
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

import numpy as np

from layerlens.analysis.parallel import spans
from layerlens.errors import LayerlensError

CHUNK_VALUES = 1 << 22
WINDOW_BYTES = 128 << 20


def spill(content: bytes | memoryview, temporary: IO[bytes]) -> None:
    try:
        temporary.write(content)
        temporary.flush()
    except OSError as error:
        with suppress(OSError):
            temporary.close()  # It would fail again on the way out, and hide this error.
        raise LayerlensError(
            f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from error


def spilled(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """The chunks joined along their first axis, as float32 in a temporary file that lasts as long as the array."""
    count = 0
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            spill(np.ascontiguousarray(chunk, np.float32).data, file)
            count += len(chunk)
        return np.memmap(file, np.float32, "r", shape=(count, *chunk.shape[1:]))


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A copy of these rows of a matrix, which may be a view of a mapped file.

    Mapped pages count as resident, and so do megabytes around each. So a file is read one window at a time.
    """
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, np.memmap) and owner.mode == "r" and hasattr(owner.base, "madvise")):
        return array[rows]
    copy, (down, across) = np.empty((len(rows), array.shape[1]), array.dtype), np.abs(array.strides)
    window_of_row = rows * down // WINDOW_BYTES
    for window in np.unique(window_of_row):
        here = np.flatnonzero(window_of_row == window)
        for columns in spans(array.shape[1], WINDOW_BYTES // max(across, 1)):
            copy[here, columns] = array[rows[here], columns]
            owner.base.madvise(mmap.MADV_DONTNEED)
    return copy
