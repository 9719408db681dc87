"""Which calibration samples judge a goal, and which of their answers count as right."""

from dataclasses import dataclass

import numpy as np

from layerlens.planning.goals import ACCURACY, AGREEMENT
from layerlens.trace import Trace
from layerlens.trace.full_model import full_predictions

LABELS, MODEL, BOTH = "labels", "model", "both"


@dataclass(frozen=True)
class Judged:
    """The `rows` of a trace, their right `answers`, and where in (layers, samples) an answer is `right`."""

    rows: np.ndarray
    answers: np.ndarray
    right: np.ndarray


def standard_for(trace: Trace, kind: str | None) -> str:
    """Whether a goal of this kind is judged by the `labels`, by the full `model`'s answers, or by `both`."""
    labelled = trace.has_answer[trace.rows("cal")]
    if kind == ACCURACY:
        return LABELS
    if kind == AGREEMENT or not labelled.any():
        return MODEL
    return LABELS if labelled.all() else BOTH


def right_answers(trace: Trace, standard: str) -> np.ndarray:
    """The answer that counts as right for each `cal` sample. By `both`, the full model's stands in for a missing label.

    The sample's loss against the full model is then its disagreement, which is never below its true loss.
    """
    labels = trace.labels[trace.rows("cal")]
    if standard == LABELS:
        return labels
    return np.where((labels >= 0) & (standard == BOTH), labels, full_predictions(trace, "cal"))


def judged_by(trace: Trace, standard: str) -> Judged:
    answers = right_answers(trace, standard)
    right = trace.readings("cal").prediction == answers
    return Judged(trace.rows("cal")[answers >= 0], answers[answers >= 0], right[:, answers >= 0])
