"""What a user's own policy is given to score, and the checks of whether a running model could follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerlens.analysis.inputs import as_array
from layerlens.analysis.softmax import Evidence, softmax
from layerlens.errors import LayerlensError, NotApplicable

# Scores may differ by this much when sums are taken in another order.
TOLERANCE = 1e-5


class LogitsWithheld(NotApplicable):
    """The policy asked for logits. They are only read from disk once it has."""


class LabelsWithheld(NotApplicable):
    """The policy asked for something that needs the label."""


@dataclass(frozen=True)
class Seen:
    """What the exits so far said of some samples, as read-only arrays of shape (exits so far, samples).

    `logits` and `probabilities` have one more axis, of classes. A policy may read `labels`, `label_logprob`,
    `label_rank` and `brier`, but is then not deployable.
    """

    _readings: Evidence
    _logits: np.ndarray | None = None
    _labels: np.ndarray | None = None

    @property
    def prediction(self) -> np.ndarray:
        """The most probable class."""
        return _read_only(self._readings.prediction)

    @property
    def confidence(self) -> np.ndarray:
        """The probability of that class."""
        return _read_only(self._readings.confidence)

    @property
    def entropy(self) -> np.ndarray:
        """Of the probabilities, in nats."""
        return _known(self._readings.entropy)

    @property
    def margin(self) -> np.ndarray:
        """The top probability less the second."""
        return _known(self._readings.margin)

    @property
    def logits(self) -> np.ndarray:
        if self._logits is None:
            raise LogitsWithheld("it reads logits, which are not kept here")
        return _read_only(self._logits)

    @property
    def probabilities(self) -> np.ndarray:
        return np.array([softmax(layer) for layer in self.logits])

    @property
    def labels(self) -> np.ndarray:
        """Of shape (samples,), with -1 for none."""
        if self._labels is None:
            raise LabelsWithheld("it reads the label")
        return _read_only(self._labels)

    @property
    def label_logprob(self) -> np.ndarray:
        return self._needing_labels("label_logprob")

    @property
    def label_rank(self) -> np.ndarray:
        return self._needing_labels("label_rank")

    @property
    def brier(self) -> np.ndarray:
        return self._needing_labels("brier")

    def _needing_labels(self, name: str) -> np.ndarray:
        if self._labels is None:
            raise LabelsWithheld("it reads the label")
        return _read_only(getattr(self._readings, name))

    def part(self, exits: int, samples: slice = slice(None)) -> "Seen":
        """The first few exits, of some of the samples."""
        readings: Any = self._readings
        return Seen(
            type(readings)(*(column[:exits, samples] for column in readings)),
            None if self._logits is None else self._logits[:exits, samples],
            None if self._labels is None else self._labels[samples],
        )


def _known(values: np.ndarray) -> np.ndarray:
    """A trace with only predictions and confidences has NaN for the other readings."""
    if np.isnan(values[:1, :1]).any():
        raise NotApplicable("it needs logits, and this trace has only predictions and confidences")
    return _read_only(values)


def _read_only(values: np.ndarray) -> np.ndarray:
    view = values.view()
    view.flags.writeable = False
    return view


def checked_scores(name: str, score: Callable[[Seen], Any], evidence: Evidence) -> np.ndarray:
    """A user's scores, of shape (exits, samples). One that gives only the latest exit's is asked at each in turn."""
    seen = evidence if isinstance(evidence, Seen) else Seen(evidence)
    exits, samples = seen.prediction.shape
    scores = as_array(score(seen))
    if scores.shape == (samples,):
        scores = np.array([*(as_array(score(seen.part(depth))) for depth in range(1, exits)), scores])
    if scores.shape != (exits, samples) or scores.dtype.kind not in "biuf":
        raise LayerlensError(
            f"The policy `{name}` must return numbers or booleans of shape (exits so far, samples), here "
            f"{(exits, samples)}, or ({samples},) for the latest exit. "
            f"It returned {scores.dtype} of shape {scores.shape}."
        )
    return scores if scores.dtype == bool else np.where(np.isnan(scores), -np.inf, scores.astype(float))


def why_not_deployable(score: Callable[[Seen], np.ndarray], seen: Seen) -> str | None:
    """A running model has only the exits so far, and other samples in its batch. Neither may change a score."""
    whole = score(seen)
    exits, samples = whole.shape
    finite = np.abs(whole[np.isfinite(whole)].astype(float))
    allowed = TOLERANCE * np.median(finite) if len(finite) else 0

    def differs(depth: int, some: slice) -> bool:
        try:
            scores = score(seen.part(depth, some))
        except (ValueError, IndexError):
            return True
        return not np.allclose(scores, whole[:depth, some], rtol=TOLERANCE, atol=allowed)

    if differs(exits, slice(None)):
        return "its scores change from one call to the next"
    if any(differs(exits, some) for some in (slice(1), slice(samples // 2, None), slice(None, None, -1))):
        return "a sample's score depends on the other samples, or on its place among them"
    for depth in range(1, exits):
        if differs(depth, slice(None)):
            return f"it looks ahead: its scores up to layer {depth - 1} need the later layers"
    return None
