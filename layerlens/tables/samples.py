"""A few samples to look at, layer by layer."""

import numpy as np
import pandas as pd

from layerlens.analysis.decisions import decide, first_layer
from layerlens.analysis.seeding import seeded_order
from layerlens.tables.registry import by_layer, table
from layerlens.trace import Trace

PER_KIND, RANDOM = 4, 64


@table("decisions")
def examples(trace: Trace, *, seed: int = 0) -> pd.DataFrame:
    """One row per picked sample and layer. `kind` is `early-wrong`, `late-right`, `misleading` or `random`.

    A `misleading` sample is confidently wrong at some layer, yet right at the last. Samples with thumbnails come first.
    """
    rows, readings = trace.required_rows("test", labelled=True), trace.readings("test", labelled=True)
    ids, labels, everyone = trace.ids[rows], trace.labels[rows], np.arange(len(rows))
    thumbnails = trace.thumbnails() if trace.thumbnails else {}
    prediction, correct = readings.prediction, readings.label_rank == 0
    decided, order = decide(prediction, labels), seeded_order(ids, seed, "examples")
    right = correct[decided.layer, everyone]
    unpictured = ~pd.Index(ids).isin(list(thumbnails))

    def best(eligible: np.ndarray, rank: np.ndarray, count: int) -> np.ndarray:
        among = order[eligible[order]]
        return among[np.lexsort((rank[among], unpictured[among]))][:count]

    picks = {
        "early-wrong": best(decided.stable & ~right, decided.layer, PER_KIND),
        "late-right": best(decided.stable & right, -decided.layer, PER_KIND),
        "misleading": best(correct[-1], -(readings.confidence * ~correct).max(axis=0), 1),
        "random": order[:RANDOM],
    }
    at, names = np.concatenate(list(picks.values())), np.array(trace.classes)
    settled = prediction[decided.layer, everyone][at]
    samples = pd.DataFrame(
        {
            "kind": np.repeat(list(picks), list(map(len, picks.values()))),
            "sample_id": ids[at],
            "class": names[labels[at]],
            "decision_layer": decided.layer[at],
            "decided_class": names[settled],
            "oracle_layer": first_layer(prediction[:, at] == prediction[-1, at]),
        }
    )
    per_layer = {"confidence": readings.confidence[:, at], "correct": correct[:, at]}
    per_layer |= {"as_decided": prediction[:, at] == settled, "as_final": prediction[:, at] == prediction[-1, at]}
    frame = samples.merge(by_layer(trace), how="cross").assign(**{key: v.T.ravel() for key, v in per_layer.items()})
    shown = (frame["kind"] != "random") & (frame["layer"] == 0)
    return frame.assign(
        png=pd.Series([thumbnails.get(name, b"") for name in frame["sample_id"].where(shown)], dtype=object)
    )
