"""What the softmax of each row says, computed tile by tile without keeping the probabilities."""

from typing import Any, NamedTuple

import numpy as np

from layerlens.analysis.inputs import BrokenLogits, as_logits
from layerlens.analysis.parallel import map_tiles

# Stands in for -inf, so that a masked class adds 0 to sums of p * z rather than NaN.
MASKED = np.float32(-1e30)
# Reductions along rows shorter than this are faster on a column-major copy.
SHORT_ROW = 32


class Readings(NamedTuple):
    """One value per row of logits. Rows without a label have NaN, and rank -1, in the last three."""

    prediction: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    margin: np.ndarray
    label_logprob: np.ndarray
    label_rank: np.ndarray
    brier: np.ndarray

    @classmethod
    def empty(cls, *shape: int) -> "Readings":
        types = (np.int32, np.float64, np.float32, np.float32, np.float32, np.int32, np.float32)
        return cls(*(np.empty(shape, dtype) for dtype in types))

    def select(self, index: Any) -> "Readings":
        return Readings(*(column[index] for column in self))

    def assign(self, index: Any, values: "Readings") -> None:
        for column, value in zip(self, values, strict=True):
            column[index] = value


def row_dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.vecdot(left, right) if left.flags.c_contiguous else np.einsum("ij,ij->i", left, right)


def row_sum(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij->i", values)


def gaps_to_top(logits: np.ndarray, tile: slice) -> tuple[np.ndarray, np.ndarray]:
    """The predictions of a tile of rows, and its logits less each row's largest, in float32."""
    rows = logits[tile]
    if rows.dtype not in (np.float32, np.float64):
        rows = rows.astype(np.float32)
    prediction = rows.argmax(axis=1)
    top = rows[np.arange(len(rows)), prediction]
    # argmax picks NaN or +inf wherever there is one, so the top value speaks for the whole row.
    if not np.isfinite(top).all():
        raise BrokenLogits(tile.start + int(np.argmin(np.isfinite(top))))
    gaps = np.empty(rows.shape, np.float32, order="F" if rows.shape[1] < SHORT_ROW else "C")
    with np.errstate(over="ignore"):
        np.subtract(rows, top[:, None], out=gaps, casting="same_kind")
    return prediction, gaps


def _odds_of_others(gaps: np.ndarray, prediction: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """exp(gaps) without the top class's 1, which would swamp the others in a float32 sum."""
    odds = np.exp(gaps, out=out)
    odds[np.arange(len(odds)), prediction] = 0
    return odds


def top_label(logits: Any) -> tuple[np.ndarray, np.ndarray]:
    """The predicted class and its softmax probability, for logits of shape (samples, classes).

    >>> prediction, confidence = top_label([[0.9, 0.1]])
    >>> int(prediction[0]), round(float(confidence[0]), 5)
    (0, 0.68997)
    """
    logits = as_logits(logits)
    prediction, confidence = np.empty(len(logits), np.int64), np.empty(len(logits))

    def read(tile: slice) -> None:
        prediction[tile], gaps = gaps_to_top(logits, tile)
        confidence[tile] = row_sum(_odds_of_others(gaps, prediction[tile], out=gaps))

    map_tiles(read, *logits.shape)
    return prediction, 1 / (1 + confidence)


def read_softmax(logits: np.ndarray, labels: np.ndarray) -> Readings:
    """The readings of logits of shape (..., samples, classes), given checked labels of shape (samples,)."""
    shape = logits.shape[:-1]
    flat, labels = logits.reshape(-1, logits.shape[-1]), np.broadcast_to(labels, shape).reshape(-1)
    readings = Readings.empty(len(flat))
    map_tiles(lambda tile: readings.assign(tile, _read_tile(flat, labels[tile], tile)), *flat.shape)
    for column in (readings.label_logprob, readings.brier):
        column[labels < 0] = np.nan
    readings.label_rank[labels < 0] = -1
    return Readings(*(column.reshape(shape) for column in readings))


def _read_tile(logits: np.ndarray, labels: np.ndarray, tile: slice) -> Readings:
    prediction, gaps = gaps_to_top(logits, tile)
    labels = np.maximum(labels, 0)
    label_gap = gaps[np.arange(len(gaps)), labels]
    rank = _label_rank(gaps, labels, label_gap, prediction)
    np.maximum(gaps, MASKED, out=gaps)
    odds = _odds_of_others(gaps, prediction, out=None)
    others = row_sum(odds).astype(np.float64)
    confidence, log_total = 1 / (1 + others), np.log1p(others)
    label_logprob = label_gap - log_total
    return Readings(
        prediction=prediction,
        confidence=confidence,
        entropy=log_total - row_dot(odds, gaps) * confidence,
        margin=(1 - odds.max(axis=1)) * confidence,
        label_logprob=label_logprob,
        label_rank=rank,
        brier=(1 + row_dot(odds, odds).astype(np.float64)) * confidence**2 - 2 * np.exp(label_logprob) + 1,
    )


def _label_rank(gaps: np.ndarray, labels: np.ndarray, label_gap: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """How many classes come before the label. Like argmax, a tie goes to the lower class."""
    rank = np.zeros(len(gaps), np.int32)
    wrong = np.flatnonzero(prediction != labels)
    rows, level = gaps[wrong], label_gap[wrong, None]
    rank[wrong] = count_true(rows > level)
    equal = rows == level
    if np.count_nonzero(equal) > len(wrong):
        rank[wrong] += count_true(equal & (np.arange(gaps.shape[1]) < labels[wrong, None]))
    return rank


def count_true(mask: np.ndarray) -> np.ndarray:
    """Along the last axis. Several times faster than summing the booleans."""
    if mask.shape[-1] < 256:
        return np.einsum("...i->...", mask.view(np.uint8)).astype(np.int32)
    return np.bitwise_count(np.packbits(mask, axis=-1)).sum(axis=-1, dtype=np.int32)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities over the last axis, in float32."""
    flat = logits.reshape(-1, logits.shape[-1])
    result = np.empty(flat.shape, np.float32)

    def normalise(tile: slice) -> None:
        prediction, gaps = gaps_to_top(flat, tile)
        log_total = np.log1p(row_sum(_odds_of_others(gaps, prediction, out=None)))
        np.subtract(gaps, log_total[:, None], out=result[tile])

    map_tiles(normalise, *flat.shape)
    return result.reshape(logits.shape)


def softmax(logits: np.ndarray) -> np.ndarray:
    """Probabilities of one block of (samples, classes), in float32."""
    _, odds = gaps_to_top(logits, slice(0, None))
    return np.multiply(np.exp(odds, out=odds), 1 / row_sum(odds)[:, None], out=odds)
