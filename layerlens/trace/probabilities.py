"""Telling probabilities from logits, however they were rounded, and turning them into logits."""

from collections.abc import Iterator, Sequence

import numpy as np

from layerlens.analysis.parallel import TILE_VALUES, spans
from layerlens.errors import LayerlensError
from layerlens.files.mapped import take

# Loose enough for probabilities that were stored in bfloat16, or with two significant digits.
SUM_TOLERANCE = 0.02
LOG_SUM_TOLERANCE = 0.01
# A row that lacks more than this lost it in classes that were rounded to 0.
LOST_IN_ZEROS = 0.1
DECLARE = "Declare that with --probabilities (probabilities=True in Python)."


def tiles(rows: np.ndarray) -> Iterator[np.ndarray]:
    for tile in spans(len(rows), TILE_VALUES // rows.shape[1]):
        yield take(rows, np.arange(tile.start, tile.stop))


def rounding_error(fractions: np.ndarray) -> float:
    """The most that rounding can have changed a value: 0.005 if all have two decimals."""
    for decimals in range(1, 5):
        scaled = np.multiply(fractions, 10**decimals, dtype=float)
        if (np.abs(scaled - scaled.round()) < 0.01).all():
            return 0.5 / 10**decimals
    return 0


def sum_to_one(tile: np.ndarray, total: float = 1) -> np.ndarray:
    """Which rows of (samples, classes) are non-negative and sum to `total`, as nearly as their rounding allows."""
    with np.errstate(invalid="ignore", over="ignore"):
        tile = np.divide(tile, total, dtype=float)
        excess = tile.sum(axis=1) - 1
        is_in_range = ((tile >= 0) & (tile <= 1 + SUM_TOLERANCE)).all(axis=1) & (excess > -1)
        if (np.abs(excess) < SUM_TOLERANCE).all() or not is_in_range.any():
            return is_in_range
        # A zero cannot have been rounded up.
        rounded = np.where(excess > 0, np.count_nonzero(tile, axis=1), tile.shape[1])
        return is_in_range & (np.abs(excess) <= np.maximum(SUM_TOLERANCE, rounded * rounding_error(tile)) + 1e-6)


def are_probabilities(rows: np.ndarray, *, logs: bool = False) -> bool:
    """Whether every row of (samples, classes), or its exponential, is non-negative and sums to 1."""
    if not logs:
        return all(sum_to_one(tile).all() for tile in tiles(rows))
    with np.errstate(over="ignore", invalid="ignore"):
        sums = (np.exp(tile, dtype=np.float32).sum(axis=1, dtype=float) for tile in tiles(rows))
        return all(np.abs(each - 1).max() < LOG_SUM_TOLERANCE for each in sums)


def lie_within(layers: Sequence[np.ndarray], highest: float) -> bool:
    return all(tile.min() >= 0 and tile.max() <= highest for rows in layers for tile in tiles(rows))


def total_of(rows: np.ndarray) -> int:
    """What a certain class has in a layer of probabilities: 1, or 100 if they are percentages."""
    if rows.shape[1] == 1:
        return 1 if sum(np.count_nonzero(tile > 1) for tile in tiles(rows)) <= len(rows) // 10 else 100
    return 100 if np.median(next(tiles(rows)).sum(axis=1, dtype=float)) > 10 else 1


def require_probabilities(layers: Sequence[np.ndarray], names: Sequence[str], ids: np.ndarray) -> None:
    for name, rows in zip(names, layers, strict=True):
        total, start = total_of(rows), 0
        for tile in tiles(rows):
            is_fit = sum_to_one(tile, total) if tile.shape[1] > 1 else ((tile >= 0) & (tile <= total))[:, 0]
            if not is_fit.all():
                row = tile[is_fit.argmin()]
                raise LayerlensError(
                    f"Layer {name} was declared or named as probabilities, but sample {ids[start + is_fit.argmin()]} "
                    f"has values from {row.min():g} to {row.max():g} that sum to {row.sum(dtype=float):g}. "
                    "Correct them, or if they are logits, say so with --logits (probabilities=False in Python)."
                )
            start += len(tile)


def refuse_probabilities(layers: Sequence[np.ndarray], names: Sequence[str]) -> None:
    """For values that were offered as logits."""
    if layers[0].shape[1] == 1:
        # A few logits may all be positive by chance.
        if lie_within(layers, 100 if len(layers[0]) >= 20 else 1):
            raise LayerlensError(
                f"Each sample has one value, and none is negative, so it is a probability and not a logit. {DECLARE} "
                "If it is a logit z, give the two columns (0, z)."
            )
        return
    for name, rows in zip(names, layers, strict=True):
        tile, total = next(tiles(rows)), total_of(rows)
        is_saturated = total == 100 and np.isin(tile, (0, 100)).all()
        # One broken row does not make logits of the others.
        if sum_to_one(tile, total).mean() > 0.5 and not is_saturated and lie_within([rows], total * 1.5):
            raise LayerlensError(
                f"The rows of layer {name} are non-negative and sum to {total}, so they are probabilities, "
                f"not logits. {DECLARE}"
            )


def log_probabilities(rows: np.ndarray, total: float) -> np.ndarray:
    """Of rows that are made to sum to 1. A single column is the probability of the second of two classes."""
    rows = np.divide(rows, total, dtype=float)
    if rows.shape[1] == 1:
        rows = np.hstack([1 - rows, rows])
    lost = 1 - rows.sum(axis=1, keepdims=True)
    if (lost > LOST_IN_ZEROS).any():
        # Scaling the other classes up instead would overstate the confidence.
        is_filled = (rows == 0) & (lost > LOST_IN_ZEROS)
        rows += is_filled * lost / np.maximum(is_filled.sum(axis=1, keepdims=True), 1)
    with np.errstate(divide="ignore"):
        return np.log(rows / rows.sum(axis=1, keepdims=True))
