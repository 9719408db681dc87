"""The decision timeline, from predictions of shape (layers, samples).

The last layer doubles as the answer "never", as in the paper's equations 8, 18, 19 and 21.
"""

from dataclasses import dataclass

import numpy as np

from layerlens.errors import LayerlensError


@dataclass(frozen=True)
class Decisions:
    """Per sample, for one window. `stable` is False where `layer` is only the fallback."""

    layer: np.ndarray
    stable: np.ndarray
    ecsl: np.ndarray
    awf: np.ndarray


@dataclass(frozen=True)
class Flips:
    """Per sample. `max_run` is a count of layers; the last three are layer indices."""

    flips: np.ndarray
    max_run: np.ndarray
    first_flip: np.ndarray
    earliest_final: np.ndarray
    earliest_correct: np.ndarray


def first_layer(holds: np.ndarray) -> np.ndarray:
    """The first layer at which `holds` (layers, ...) is true, else the last layer."""
    waiting = np.ones(holds.shape[1:], bool)
    first = np.zeros(holds.shape[1:], np.min_scalar_type(len(holds)))
    for layer in holds[:-1]:
        first += np.greater(waiting, layer, out=waiting).view(np.uint8)
    return first.astype(np.int32)


def run_lengths(predictions: np.ndarray) -> np.ndarray:
    """For how many layers each prediction has stood, this one included."""
    runs = np.ones(predictions.shape, np.int32)
    for layer in range(1, len(predictions)):
        runs[layer] += runs[layer - 1] * (predictions[layer] == predictions[layer - 1])
    return runs


def decide(predictions: np.ndarray, labels: np.ndarray, k: int = 2) -> Decisions:
    """Where each sample's prediction first stands for k + 1 layers.

    >>> decide(np.array([[3], [1], [1], [1], [2]]), np.array([1])).layer.tolist()
    [1]
    """
    if k < 1:
        raise LayerlensError(f"The stability window k must be at least 1, but it is {k}.")
    starts_run = np.zeros(predictions.shape, bool)
    starts_run[:-k] = run_lengths(predictions)[k:] > k
    correct = predictions == labels
    return Decisions(
        layer=first_layer(starts_run),
        stable=starts_run.max(axis=0),
        ecsl=first_layer(starts_run & correct),
        awf=first_layer(starts_run & ~correct.any(axis=0)),
    )


def last_change(predictions: np.ndarray) -> np.ndarray:
    """The layer from which each sample's prediction stands to the end.

    >>> last_change(np.array([[3], [1], [1], [1]])).tolist()
    [1]
    """
    return len(predictions) - run_lengths(predictions)[-1]


def count_flips(predictions: np.ndarray, labels: np.ndarray) -> Flips:
    """How each sample's prediction changes with depth.

    >>> count_flips(np.array([[3], [1], [1], [1], [2]]), np.array([1])).flips.tolist()
    [2]
    """
    runs = run_lengths(predictions)
    return Flips(
        flips=(runs[1:] == 1).sum(axis=0, dtype=np.int32),
        max_run=runs.max(axis=0),
        first_flip=first_layer(predictions != predictions[0]),
        earliest_final=first_layer(predictions == predictions[-1]),
        earliest_correct=first_layer(predictions == labels),
    )


def depth_band(layer: np.ndarray, layers: int) -> np.ndarray:
    """0 for early (under 0.3 of the last index), 1 for mid (under 0.7), 2 for late."""
    last = layers - 1
    return (10 * layer >= 3 * last).astype(np.int32) + (10 * layer >= 7 * last)
