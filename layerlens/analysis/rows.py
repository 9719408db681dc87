"""Operations along the rows of one tile of logits, each in the form that NumPy runs fastest."""

from typing import Any

import numpy as np

from layerlens.analysis.inputs import BrokenLogits, as_labels, as_logits
from layerlens.errors import NotApplicable

# Reductions along rows shorter than this are faster on a column-major copy.
SHORT_ROW = 48
# Stands in for -inf, so that a masked class adds 0 to sums of p * z rather than NaN.
MASKED = np.float32(-1e30)
# A row whose top logit is no further from 0 neither overflows nor underflows in float32, and needs no shift.
SAFE_TOP = 32


def as_labelled_logits(logits: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The checked logits (samples, classes) and labels of the rows that have a label."""
    logits = as_logits(logits)
    labels = as_labels(labels, *logits.shape)
    if not (known := labels >= 0).any():
        raise NotApplicable("it needs at least one labelled sample")
    return (logits, labels) if known.all() else (logits[known], labels[known])


def row_dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.vecdot(left, right) if left.flags.c_contiguous else np.einsum("ij,ij->i", left, right)


def row_sum(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij->i", values)


def row_max(values: np.ndarray) -> np.ndarray:
    if not values.flags.c_contiguous:
        return values.max(axis=1)
    return np.maximum.reduceat(values.ravel(), np.arange(0, values.size, values.shape[1]))


def count_true(mask: np.ndarray) -> np.ndarray:
    """Along the last axis. Several times faster than summing the booleans."""
    if mask.shape[-1] < 256:
        return np.einsum("...i->...", mask.view(np.uint8)).astype(np.int32)
    return np.bitwise_count(np.packbits(mask, axis=-1)).sum(axis=-1, dtype=np.int32)


def at_least(values: np.ndarray, floor: float | np.floating, out: np.ndarray | None = None) -> np.ndarray:
    """np.maximum with a scalar is not vectorised, but clip is."""
    return values.clip(np.float32(floor), np.float32(np.inf), out=out)


def places(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Where one column of each row lies in `rows.ravel("K")`."""
    count, width = rows.shape
    return np.arange(0, rows.size, width) + columns if rows.flags.c_contiguous else columns * count + np.arange(count)


def at_columns(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return rows.ravel("K").take(places(rows, columns))


def first_equal(columns: np.ndarray, top: np.ndarray) -> np.ndarray:
    """For each sample, the first class that has its `top` value. `columns` is (classes, samples), under 256 classes."""
    countdown = (columns == top).view(np.uint8)
    countdown *= np.arange(len(columns), 0, -1, dtype=np.uint8)[:, None]
    return (len(columns) - countdown.max(axis=0)).astype(np.intp)


def with_top(logits: np.ndarray, tile: slice = slice(0, None)) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A tile's rows as contiguous floats, which may be a view, with each one's prediction and largest logit."""
    rows, classes = logits[tile], logits.shape[1]
    dtype = np.float64 if rows.dtype == np.float64 else np.float32
    if classes < SHORT_ROW:
        rows = np.asfortranarray(rows, dtype)
        top = rows.max(axis=1)
        prediction = first_equal(rows.T, top)
    else:
        rows = np.ascontiguousarray(rows, dtype)
        top = at_columns(rows, prediction := rows.argmax(axis=1))
    # Both pick NaN or +inf wherever there is one, so the top value speaks for the whole row.
    if not np.isfinite(top).all():
        raise BrokenLogits(tile.start + int(np.argmin(np.isfinite(top))))
    return rows, prediction, top


def less(rows: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each row less its level, in float32."""
    with np.errstate(over="ignore"):
        return np.subtract(rows, levels[:, None], out=np.empty_like(rows, np.float32), casting="same_kind")


def gaps_to_top(logits: np.ndarray, tile: slice) -> np.ndarray:
    """A tile's logits less each row's largest, and no lower than MASKED."""
    rows, _, top = with_top(logits, tile)
    gaps = less(rows, top)
    return gaps if gaps.min() >= MASKED else at_least(gaps, MASKED, out=gaps)
