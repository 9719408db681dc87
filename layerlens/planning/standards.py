"""Which calibration samples judge a goal, and which of their answers count as right."""

from dataclasses import dataclass

import numpy as np

from layerlens.analysis.softmax import Readings
from layerlens.planning.goals import ACCURACY, AGREEMENT
from layerlens.trace import Trace
from layerlens.trace.full_model import agrees

LABELS, MODEL, BOTH = "labels", "model", "both"


@dataclass(frozen=True)
class Judged:
    """The `rows` of a trace, their `readings`, and where in (layers, samples) an answer is `right`."""

    rows: np.ndarray
    readings: Readings
    right: np.ndarray


def standard_for(trace: Trace, kind: str | None) -> str:
    """Whether a goal of this kind is judged by the `labels`, by the full `model`'s answers, or by `both`."""
    labelled = trace.has_answer[trace.rows("cal")]
    if kind == ACCURACY:
        return LABELS
    if kind == AGREEMENT or not labelled.any():
        return MODEL
    return LABELS if labelled.all() else BOTH


def judged_by(trace: Trace, standard: str) -> Judged:
    """By `both`, the full model's answer stands in for a missing label.

    The sample's loss against the full model is then its disagreement, which is never below its true loss.
    """
    rows, readings = trace.rows("cal", labelled=standard == LABELS), trace.readings("cal", labelled=standard == LABELS)
    if standard == LABELS:
        return Judged(rows, readings, readings.label_rank == 0)
    by_label = trace.has_answer[rows] & (standard == BOTH)
    return Judged(rows, readings, np.where(by_label, readings.label_rank == 0, agrees(trace, "cal")))
