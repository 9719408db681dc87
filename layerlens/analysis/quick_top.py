"""The top of each row, for float32 logits with too few classes for NumPy to vectorise an argmax."""

import numpy as np

from layerlens.analysis.rows import SAFE_TOP, first_equal, row_sum

# Rows up to the first length are turned into columns. From the second, the plain argmax is as fast.
TURNED, VECTORISED = 29, 64

# Each row's prediction, the exp of its top logit, and the sum of that of its other logits.
Top = tuple[np.ndarray, np.ndarray, np.ndarray]


def quick_top(rows: np.ndarray) -> Top | None:
    """None if the rows are of another kind, or if one is broken or would overflow."""
    if rows.dtype != np.float32 or not rows.flags.c_contiguous or rows.shape[1] >= VECTORISED:
        return None
    return _by_columns(rows) if rows.shape[1] <= TURNED else _by_rows(rows)


def _by_columns(rows: np.ndarray) -> Top | None:
    count, columns = len(rows), rows.T.copy()
    top = columns.max(axis=0)
    if not np.abs(top).max() <= SAFE_TOP:
        return None
    prediction = first_equal(columns, top)
    np.exp(columns, out=columns).ravel()[prediction * count + np.arange(count)] = 0
    return prediction, np.exp(top), columns.sum(axis=0)


def _by_rows(rows: np.ndarray) -> Top | None:
    starts, bits = np.arange(0, rows.size, rows.shape[1]), rows.view(np.int32).ravel()
    # As integers, whose maximum is faster, positive floats keep their order. Negative ones reverse it.
    top = np.maximum.reduceat(bits, starts)
    if top.min() < 0:
        top = np.where(top < 0, np.minimum.reduceat(bits, starts), top)
    top = top.view(np.float32)
    if not np.abs(top).max() <= SAFE_TOP:
        return None
    at_top = np.flatnonzero(rows == top[:, None])
    if len(at_top) > len(rows):
        at_top = at_top.take(np.searchsorted(at_top, starts))
    others = np.exp(rows)
    others.ravel()[at_top] = 0
    rest = row_sum(others)
    # A NaN with its sign set is no integer's maximum, and only shows here.
    return None if np.isnan(rest.max()) else (at_top - starts, np.exp(top), rest)
