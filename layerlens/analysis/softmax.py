"""What the softmax of each row says, computed tile by tile without keeping the probabilities."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from layerlens.analysis.inputs import as_logits
from layerlens.analysis.parallel import TILE_VALUES, map_tiles, spans, thread_count, thread_map
from layerlens.analysis.quick_top import quick_top
from layerlens.analysis.rows import (
    MASKED,
    SAFE_TOP,
    at_columns,
    at_least,
    count_true,
    less,
    places,
    row_dot,
    row_max,
    row_sum,
    with_top,
)

# Waking a thread pays from about this many logits for each.
THREAD_VALUES = 120_000


class Evidence(Protocol):
    """The readings that need no label. They are all that a running model knows, and all that a policy may use."""

    @property
    def prediction(self) -> np.ndarray: ...
    @property
    def confidence(self) -> np.ndarray: ...
    @property
    def entropy(self) -> np.ndarray: ...
    @property
    def margin(self) -> np.ndarray: ...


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

    def take(self, samples: np.ndarray) -> "Readings":
        """Unlike `select`, this leaves each layer's values side by side."""
        return Readings(*(column.take(samples, axis=-1) for column in self))

    def assign(self, index: Any, values: "Readings") -> None:
        for column, value in zip(self, values, strict=True):
            column[index] = value


class _Odds:
    """`others` is exp(`logits`) without the top class, whose `own` would swamp them in a float32 sum.

    `logits` are a tile's, shifted only in the rows that need it, and `top` is the largest of each row.
    """

    def __init__(self, logits: np.ndarray, tile: slice = slice(0, None)) -> None:
        self.logits, self.prediction, self.top = with_top(logits, tile)
        is_far = np.abs(self.top) > SAFE_TOP
        if self.top.dtype != np.float32 or is_far.any():
            shift = self.top * (is_far | (self.top.dtype != np.float32))
            self.logits, self.top = less(self.logits, shift), (self.top - shift).astype(np.float32)
        self.others = np.exp(self.logits)
        flat, self.at_top = self.others.ravel("K"), places(self.others, self.prediction)
        self.own = flat.take(self.at_top)
        flat[self.at_top] = 0

    def against_top(self) -> np.ndarray:
        return np.divide(row_sum(self.others), self.own, dtype=float)


def top_label(logits: Any) -> tuple[np.ndarray, np.ndarray]:
    """The predicted class and its softmax probability, for logits of shape (samples, classes).

    >>> prediction, confidence = top_label([[0.9, 0.1]])
    >>> int(prediction[0]), round(float(confidence[0]), 5)
    (0, 0.68997)
    """
    logits = as_logits(logits)
    prediction, confidence = np.empty(len(logits), np.int64), np.empty(len(logits))

    def read(tile: slice) -> None:
        if (found := quick_top(logits[tile])) is None:
            odds = _Odds(logits, tile)
            found = odds.prediction, odds.own, row_sum(odds.others)
        prediction[tile], own = found[0], found[1].astype(float)
        np.divide(own, own + found[2], out=confidence[tile])

    # So little is done per value that threads only gain if each gets one even share, in large tiles.
    threads = max(1, min(thread_count(), logits.size // THREAD_VALUES))
    each = -(-logits.size // (3 * TILE_VALUES * threads))
    tiles = spans(len(logits), -(-len(logits) // (each * threads)))
    shares = (tiles[share] for share in spans(len(tiles), each))
    list(thread_map(lambda share: list(map(read, share)), shares, None if threads > 1 else 1))
    return prediction, confidence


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
    odds, labels = _Odds(logits, tile), np.maximum(labels, 0)
    label_logit, against, own = at_columns(odds.logits, labels), odds.against_top(), odds.own.astype(float)
    confidence, log_total = 1 / (1 + against), np.log1p(against)
    label_logprob = np.subtract(label_logit, odds.top, dtype=float) - log_total
    finite = odds.logits if odds.logits.min() >= MASKED else at_least(odds.logits, MASKED)
    mean_gap = (row_dot(odds.others, finite) / own - against * odds.top) * confidence
    return Readings(
        prediction=odds.prediction,
        confidence=confidence,
        entropy=log_total - np.minimum(mean_gap, 0),
        margin=(1 - row_max(odds.others) / own) * confidence,
        label_logprob=label_logprob,
        label_rank=_label_rank(odds.logits, labels, label_logit, odds.prediction),
        brier=(1 + row_dot(odds.others, odds.others) / own**2) * confidence**2 - 2 * np.exp(label_logprob) + 1,
    )


def _label_rank(logits: np.ndarray, labels: np.ndarray, label_logit: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """How many classes come before the label. Like argmax, a tie goes to the lower class."""
    is_wrong = prediction != labels
    # Picking rows out only pays when they are few.
    wrong = slice(None) if is_wrong.mean() > 0.6 or not logits.flags.c_contiguous else np.flatnonzero(is_wrong)
    rank, rows, level = np.zeros(len(logits), np.int32), logits[wrong], label_logit[wrong, None]
    rank[wrong] = count_true(rows > level)
    if np.count_nonzero(equal := rows == level) > len(rows):
        rank[wrong] += count_true(equal & (np.arange(logits.shape[1]) < labels[wrong, None]))
    return np.maximum(rank, is_wrong) * is_wrong


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities of one block of (samples, classes), in float32."""
    odds = _Odds(logits)
    log_total = odds.top + np.log1p(odds.against_top()).astype(np.float32)
    return np.subtract(odds.logits, log_total[:, None], out=odds.others)


def softmax(logits: np.ndarray, total: float = 1, tile: slice = slice(0, None)) -> np.ndarray:
    """Probabilities of one block of (samples, classes), in float32, that sum to `total`."""
    odds = _Odds(logits, tile)
    odds.others.ravel("K")[odds.at_top] = odds.own
    return np.multiply(odds.others, np.float32(total) / row_sum(odds.others)[:, None], out=odds.others)
