"""Every sample, scored for a look: suspect labels, hard samples, unsure answers and confident mistakes."""

import numpy as np
import pandas as pd

from layerlens.analysis.decisions import decide
from layerlens.analysis.seeding import seeded_order
from layerlens.analysis.suspicion import hardness, suspect_labels, wrongness
from layerlens.errors import NotApplicable, require_choice
from layerlens.tables.registry import table
from layerlens.trace import Trace
from layerlens.trace.full_model import with_classifier

SORTS = ("suspect", "hard", "unsure", "wrong")
TRAIN = "train"


def parts_of(trace: Trace) -> list[Trace]:
    """The held-out samples, and then the training samples if `extract --folds` has covered them."""
    return [with_classifier(trace), *filter(None, [trace.out_of_fold()])]


def scored(trace: Trace) -> pd.DataFrame:
    """A row per sample. The index is its place in `parts_of(trace)`: the part, and the row there."""

    def compute() -> pd.DataFrame:
        frames = [_scored(part) for part in parts_of(trace)]
        frames[1:] = [frame.assign(split=TRAIN) for frame in frames[1:]]
        return pd.concat(frames, keys=range(len(frames)))

    return trace.cached("scored samples", compute)


def _scored(trace: Trace) -> pd.DataFrame:
    readings, labels = trace.readings(), trace.labels
    names = pd.array([*trace.classes, None], "string")
    suggested, suspicion = suspect_labels(readings, labels, len(trace.classes))
    decided = decide(readings.prediction, labels)
    frame = pd.DataFrame(
        {
            "sample_id": trace.ids,
            "split": trace.split,
            "label": names[labels],
            "prediction": names[readings.prediction[-1]],
            "confidence": readings.confidence[-1],
            "suggested": names[suggested],
            "suspect": suspicion,
            "hard": hardness(readings),
            "unsure": 1 - readings.confidence[-1],
            "wrong": wrongness(readings, labels),
            "decision_layer": pd.arrays.IntegerArray(decided.layer, ~decided.stable),
        }
    )
    # Equal scores then rank alike, whatever the order of the rows.
    return frame.iloc[seeded_order(trace.ids, 0, "ranking")]


def worst_first(scores: pd.DataFrame, sort: str, top: int | None = None) -> pd.DataFrame:
    """The rows of `scored` that have this score, from the highest. For `wrong`, those are the mistakes."""
    require_choice("--sort", sort, SORTS)
    values = scores[sort].to_numpy()
    rows = np.flatnonzero(values > 0 if sort == "wrong" else ~np.isnan(values))
    if top is not None and top < len(rows):
        rows = rows[values[rows] >= np.partition(values[rows], -top)[-top]]
    return scores.iloc[rows[np.argsort(-values[rows], kind="stable")][:top]]


def require_labels(scores: pd.DataFrame, sort: str) -> None:
    if sort in ("suspect", "wrong") and scores["label"].isna().all():
        raise NotApplicable(f"Ranking by `{sort}` needs labels, and there are none. Sort by `hard` or `unsure`.")


@table("decisions", when=lambda trace: np.any(trace.has_answer))
def suspects(trace: Trace) -> pd.DataFrame:
    """Every labelled sample, with the label that is likeliest to be wrong first.

    Parameters
    ----------
    trace : Trace
        Its `cal` and `test` samples are ranked, and its training samples too after `extract --folds`.

    Returns
    -------
    DataFrame
        `sample_id`, `split`, `label`, `suggested` (the class that the deeper layers favour) and `score`.
    """
    require_labels(scored(trace), "suspect")
    ranked = worst_first(scored(trace), "suspect").rename(columns={"suspect": "score"})
    return ranked[["sample_id", "split", "label", "suggested", "score"]].reset_index(drop=True)
