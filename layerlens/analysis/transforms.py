"""Post-hoc predictors. Each maps logits (layers, samples, classes) to new logits, and never looks ahead."""

import numpy as np

from layerlens.analysis.parallel import map_tiles
from layerlens.analysis.rows import at_least, gaps_to_top, row_max, row_sum
from layerlens.analysis.softmax import softmax, top_label

_TINY = np.finfo(np.float32).tiny


def product(
    logits: np.ndarray, weights: np.ndarray, clip: float | None = None, softplus: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The log of the running product of rectified logits, and the rows where every class had died.

    Those rows, a mask of shape (layers, samples), keep their own exit's logits.
    """
    result, all_dead = np.empty(logits.shape, np.float32), np.empty(logits.shape[:2], bool)
    for layer, (scores, out) in enumerate(zip(logits, result, strict=True)):
        scores = scores if clip is None else np.minimum(scores, np.float32(clip))
        if softplus:
            # Below -30, softplus(z) is exp(z) to float32 precision, and its log would underflow.
            out[:] = np.where(scores < -30, scores, np.log(np.logaddexp(0, np.maximum(scores, -30))))
        else:
            with np.errstate(divide="ignore"):
                np.log(at_least(scores, 0, out=out), out=out)
        out *= np.float32(weights[layer])
        if layer:
            out += result[layer - 1]
        all_dead[layer] = np.isneginf(row_max(out))
    result[all_dead] = logits[all_dead]
    return result, all_dead


def most_confident_exit(confidence: np.ndarray) -> np.ndarray:
    """For each layer and sample, the most confident exit so far. A tie goes to the later."""
    is_best = confidence >= np.maximum.accumulate(confidence)
    return np.maximum.accumulate(is_best * np.arange(len(confidence))[:, None])


def caching(logits: np.ndarray) -> np.ndarray:
    confidence = top_label(logits.reshape(-1, logits.shape[2]))[1].reshape(logits.shape[:2])
    return logits[most_confident_exit(confidence), np.arange(logits.shape[1])]


def ensemble(logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The log of the weighted mean of the probabilities so far."""
    result, total = np.empty(logits.shape, np.float32), np.full(logits.shape[1:], _TINY)
    for layer, share in enumerate((weights / weights.sum()).astype(np.float32)):
        total += softmax(logits[layer], share)
        np.log(total, out=result[layer])
    return result


def laplace(logits: np.ndarray, variance: np.ndarray, directions: np.ndarray, temperature: float) -> np.ndarray:
    """The log of the mean softmax over draws from the last layer's posterior.

    `variance` (layers, samples) is phi' V phi, and `directions` (layers, draws, classes) holds L eps.
    """
    result = np.empty(logits.shape, np.float32)
    for layer, out in enumerate(result):
        spread = np.sqrt(variance[layer], dtype=np.float32) / np.float32(temperature)
        out[:] = _mean_softmax(logits[layer] / np.float32(temperature), spread, directions[layer])
    return np.log(at_least(result, _TINY, out=result), out=result)


def _mean_softmax(logits: np.ndarray, spread: np.ndarray, directions: np.ndarray) -> np.ndarray:
    def of_tile(tile: slice) -> np.ndarray:
        gaps = gaps_to_top(logits, tile)
        total, drawn = np.zeros_like(gaps), np.empty_like(gaps)
        for direction in directions:
            np.add(np.multiply(spread[tile, None], direction, out=drawn), gaps, out=drawn)
            np.exp(np.subtract(drawn, row_max(drawn)[:, None], out=drawn), out=drawn)
            total += np.multiply(drawn, 1 / row_sum(drawn)[:, None], out=drawn)
        return total / len(directions)

    return np.concatenate(map_tiles(of_tile, *logits.shape))
