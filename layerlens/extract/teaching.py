"""Settles what the heads are fitted to: labels, the model's own answers, or both."""

from dataclasses import dataclass

import numpy as np

from layerlens.data.source import Source
from layerlens.errors import LayerlensError
from layerlens.heads.probes import STRONG

LABELS, MODEL, BOTH = "labels", "model", "labels and model"
# The model's softened answers also tell which samples are hard, and which classes alike.
TEMPERATURE, TEXT_TEMPERATURE = 2.0, 4.0
STRONG_LABEL_SHARE = 0.5


@dataclass(frozen=True)
class Teaching:
    """`label_share` and `temperature` are those of `Targets`."""

    fit_to: str
    label_share: float = 1.0
    temperature: float = 1.0

    @classmethod
    def choose(cls, wanted: str | None, probe: str, train: Source, has_classifier: bool) -> "Teaching":
        if wanted == MODEL and not has_classifier:
            raise LayerlensError("--fit-to model needs a classifier whose classes are the data's, and there is none.")
        if wanted == LABELS or not has_classifier:
            return cls(LABELS)
        temperature = TEXT_TEMPERATURE if train.kind == "text" else TEMPERATURE
        if wanted == MODEL or not train.labelled.any():
            return cls(MODEL, 0.0, temperature)
        if probe == STRONG:
            return cls(BOTH, STRONG_LABEL_SHARE, temperature)
        # What a linear probe can read of the labels is the papers' question.
        return cls(LABELS if probe == "paper" or train.labelled.all() else BOTH)


def require_fittable(train: Source, teaching: Teaching) -> None:
    samples, answers = len(np.unique(train.fingerprints)), len(np.unique(train.labels))
    if teaching.fit_to != LABELS and samples < 3:
        raise LayerlensError(f"Heads need at least 3 samples, but the training part of {train.name} has {samples}.")
    if teaching.fit_to == LABELS and (samples < 3 or answers < 2):
        raise LayerlensError(
            "Without the model's own classifier, heads need labelled samples with at least 2 different answers. "
            f"The training part of {train.name} has {samples} with {answers}. Give a folder per class, "
            "or name the column with --label, and check --limit."
        )
