"""Arrays that stay on disk, so that they need not fit in memory."""

import mmap
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from layerlens.errors import LayerlensError

CHUNK_VALUES = 1 << 22


def spilled(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """The chunks joined along their first axis, as float32 in a temporary file that lasts as long as the array."""
    count = 0
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            try:
                file.write(np.ascontiguousarray(chunk, np.float32).data)
                file.flush()
            except OSError as error:
                raise LayerlensError(
                    f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with room."
                ) from error
            count += len(chunk)
        return np.memmap(file, np.float32, "r", shape=(count, *chunk.shape[1:]))


def take(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """A copy of these rows. Pages of a mapped file count as resident until they are given up, so they are."""
    copy = np.array(array[rows], copy=True if isinstance(rows, slice) else None)
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(owner, np.memmap) and owner.mode == "r" and hasattr(owner.base, "madvise"):
        owner.base.madvise(mmap.MADV_DONTNEED)
    return copy
