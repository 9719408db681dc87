"""Samples to look at, with their pictures or texts and their paths through the layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.decisions import decide, first_layer
from layerlens.analysis.seeding import seeded_order
from layerlens.errors import LayerlensError, NotApplicable, require_choice
from layerlens.tables.registry import by_layer, table
from layerlens.tables.suspects import SORTS, TRAIN, parts_of, require_labels, scored, worst_first
from layerlens.trace import BaseTrace, Trace

PER_KIND, RANDOM = 4, 64
# By each score: the samples in the table `samples`, and those whose previews a run keeps.
BROWSED, PREVIEWED = 24, 100

# From a part of the samples and some of its rows, to a PNG or a text for those that it finds.
FindPreviews = Callable[[Trace, np.ndarray], dict[int, bytes | str]]


def ranking(
    trace: BaseTrace,
    sort: str | None = None,
    *,
    top: int | None = None,
    split: str | None = None,
    paths: bool = False,
    find: FindPreviews | None = None,
) -> pd.DataFrame:
    """The samples by one score, worst first, as `layerlens samples` writes them. docs/samples.md has the columns.

    Parameters
    ----------
    trace : Trace
    sort : str, optional
        `suspect`, `hard`, `unsure` or `wrong`. By default `suspect`, or `unsure` if there are no labels.
    top : int, optional
        How many samples. By default all.
    split : str, optional
        Only `train`, `cal` or `test`.
    paths : bool
        Add each sample's picture, and its prediction and confidence at every layer.
    find : callable, optional
        Supplies the pictures or texts that the run lacks.
    """
    if not isinstance(trace, Trace):
        raise NotApplicable("Samples are ranked for classifiers, and this is a regression trace.")
    scores = scored(trace)
    if split is not None:
        require_choice("--split", split, (TRAIN, "cal", "test"))
        if (scores := scores[scores["split"] == split]).empty:
            remedy = " `layerlens extract --folds 5` adds them." if split == TRAIN else ""
            raise LayerlensError(f"The run has no `{split}` samples.{remedy}")
    sort = sort or ("suspect" if scores["label"].notna().any() else "unsure")
    require_labels(scores, sort)
    ranked = worst_first(scores, sort)
    frame, kept = _described(trace, ranked[:top], paths, find), _kept_columns(trace, ranked[:top])
    # A user's column may have the name of one of ours.
    kept = kept.rename(columns=lambda name: f"metadata.{name}" if name in (*frame, "png") else name)
    frame = pd.concat([frame, kept], axis=1).reset_index(drop=True)
    frame.attrs |= {"sort": sort, "ranked": len(ranked), "kept": list(kept), "layers": list(parts_of(trace)[0].layers)}
    return frame


@table("decisions")
def samples(trace: Trace) -> pd.DataFrame:
    """The worst few samples by each score, a row for each, with their previews and their paths through the layers.

    Parameters
    ----------
    trace : Trace
    """
    return _described(trace, _worst_by_any(scored(trace), BROWSED), paths=True).reset_index(drop=True)


def worth_showing(trace: Trace) -> np.ndarray:
    """The rows of the samples whose previews a run keeps."""
    rows = _worst_by_any(scored(trace), PREVIEWED).index.get_level_values(1).to_numpy()
    if not len(tested := trace.rows("test", labelled=True)):
        return rows
    picks = _example_picks(trace, np.ones(len(tested), bool), seed=0)
    return np.union1d(rows, tested[np.concatenate([at for kind, at in picks.items() if kind != "random"])])


def _worst_by_any(scores: pd.DataFrame, count: int) -> pd.DataFrame:
    picked = pd.concat([worst_first(scores, sort, count) for sort in SORTS])
    return picked[~picked.index.duplicated()]


def _of_each_part(trace: Trace, picked: pd.DataFrame, columns: Callable[[Trace, np.ndarray], Any]) -> pd.DataFrame:
    """`columns(part, rows)` for the `picked` rows of `scored`, in their order."""
    part_of, rows = (picked.index.get_level_values(level).to_numpy() for level in (0, 1))
    frames = [
        pd.DataFrame(columns(part, rows[part_of == at]), index=picked.index[part_of == at])
        for at, part in enumerate(parts_of(trace))
    ]
    return pd.concat([frame for frame in frames if len(frame)] or frames).reindex(picked.index)


def _described(trace: Trace, picked: pd.DataFrame, paths: bool, find: FindPreviews | None = None) -> pd.DataFrame:
    def columns(part: Trace, rows: np.ndarray) -> dict[str, Any]:
        stored: dict[Any, bytes | str] = {**_stored(part.excerpts), **_stored(part.thumbnails if paths else None)}
        previews = {row: stored[name] for row, name in zip(rows, part.ids[rows], strict=True) if name in stored}
        if find:
            previews |= find(part, np.setdiff1d(rows, list(previews)))
        shown = [previews.get(row) for row in rows]
        texts = [preview if isinstance(preview, str) else "" for preview in shown]
        if part.metadata is not None and "text" in part.metadata and not previews:
            texts = part.metadata["text"].iloc[rows].astype(object).fillna("").map(str).tolist()
        if not paths:
            return {"text": texts}
        readings = part.readings().take(rows)
        return {
            "text": texts,
            "png": [preview if isinstance(preview, bytes) else b"" for preview in shown],
            "path_prediction": np.array(part.classes, object)[readings.prediction.T].tolist(),
            "path_confidence": readings.confidence.T.tolist(),
        }

    frame = pd.concat([picked, _of_each_part(trace, picked, columns)], axis=1)
    return frame if paths or frame["text"].map(len).any() else frame.drop(columns="text")


def _stored(read: Callable[[], dict[str, Any]] | None) -> dict[str, Any]:
    return read() if read else {}


def _kept_columns(trace: Trace, picked: pd.DataFrame) -> pd.DataFrame:
    def columns(part: Trace, rows: np.ndarray) -> dict[str, Any]:
        kept = {} if part.metadata is None else {name: values.array[rows] for name, values in part.metadata.items()}
        if part.groups is not None:
            kept = {"group": part.groups[rows]} | {"metadata.group" if n == "group" else n: v for n, v in kept.items()}
        return {name: values for name, values in kept.items() if name != "text" or part.thumbnails or part.excerpts}

    return _of_each_part(trace, picked, columns)


def _example_picks(trace: Trace, eligible: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """By kind, places among the labelled `test` samples. A `random` one need not be `eligible`."""
    rows, readings = trace.rows("test", labelled=True), trace.readings("test", labelled=True)
    correct, decided = readings.label_rank == 0, decide(readings.prediction, trace.labels[rows])
    right, order = correct[decided.layer, np.arange(len(rows))], seeded_order(trace.ids[rows], seed, "examples")

    def best(of_kind: np.ndarray, rank: np.ndarray, count: int) -> np.ndarray:
        among = order[(of_kind & eligible)[order]]
        return among[np.argsort(rank[among], kind="stable")][:count]

    return {
        "early-wrong": best(decided.stable & ~right, decided.layer, PER_KIND),
        "late-right": best(decided.stable & right, -decided.layer, PER_KIND),
        "misleading": best(correct[-1], -(readings.confidence * ~correct).max(axis=0), 1),
        "random": order[:RANDOM],
    }


@table("decisions")
def examples(trace: Trace, *, seed: int = 0) -> pd.DataFrame:
    """One row per picked sample and layer. `kind` is `early-wrong`, `late-right`, `misleading` or `random`.

    A `misleading` sample is confidently wrong at some layer, yet right at the last. Where the run keeps pictures or
    texts, all but the `random` samples have one, in their first row.

    Parameters
    ----------
    trace : Trace
    seed : int
        Decides the `random` samples, and among equals.
    """
    rows, readings = trace.required_rows("test", labelled=True), trace.readings("test", labelled=True)
    ids, labels, everyone = trace.ids[rows], trace.labels[rows], np.arange(len(rows))
    thumbnails, excerpts = _stored(trace.thumbnails), _stored(trace.excerpts)
    has_preview = pd.Index(ids).isin([*thumbnails, *excerpts])
    picks = _example_picks(trace, has_preview | ~has_preview.any(), seed)
    prediction, correct = readings.prediction, readings.label_rank == 0
    decided = decide(prediction, labels)
    at, names = np.concatenate(list(picks.values())), np.array(trace.classes)
    settled = prediction[decided.layer, everyone][at]
    picked = pd.DataFrame(
        {
            "kind": np.repeat(list(picks), list(map(len, picks.values()))),
            "sample_id": ids[at],
            "class": names[labels[at]],
            "decision_layer": decided.layer[at],
            "decided_class": names[settled],
            "final_class": names[prediction[-1, at]],
            "oracle_layer": first_layer(prediction[:, at] == prediction[-1, at]),
        }
    )
    per_layer = {
        "prediction": names[prediction[:, at]],
        "confidence": readings.confidence[:, at],
        "correct": correct[:, at],
    }
    per_layer |= {"as_decided": prediction[:, at] == settled, "as_final": prediction[:, at] == prediction[-1, at]}
    frame = picked.merge(by_layer(trace), how="cross").assign(**{key: v.T.ravel() for key, v in per_layer.items()})
    shown = frame["sample_id"].where((frame["kind"] != "random") & (frame["layer"] == 0))
    pngs = pd.Series([thumbnails.get(name, b"") for name in shown], dtype=object)
    return frame.assign(png=pngs, text=[excerpts.get(name, "") for name in shown])
