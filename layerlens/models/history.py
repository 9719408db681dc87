"""What the exits so far said about each sample of a batch, in arrays of shape (samples, exits, ...)."""

from typing import NamedTuple

import numpy as np

from layerlens.analysis.inputs import UNLABELLED
from layerlens.analysis.softmax import read_softmax

History = dict[str, np.ndarray]


class ExitReadings(NamedTuple):
    """What a policy decides on, in arrays of shape (exits so far, samples)."""

    prediction: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    margin: np.ndarray

    @classmethod
    def of(cls, history: History) -> "ExitReadings":
        return cls(*(history[name].T for name in cls._fields))


def extended(history: History, **values: np.ndarray) -> History:
    """With one more exit's values."""
    longer = dict(history)
    for name, value in values.items():
        longer[name] = np.concatenate([history[name], value[:, None]], axis=1) if name in history else value[:, None]
    return longer


def with_readings(history: History, logits: np.ndarray) -> History:
    """With what one more exit's softmax says."""
    readings = read_softmax(logits, np.full(len(logits), UNLABELLED))
    return extended(history, **{name: getattr(readings, name) for name in ExitReadings._fields})
