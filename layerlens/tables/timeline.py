"""The decision timeline: where predictions settle, and whether they settle on the truth."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from layerlens.analysis.decisions import count_flips, decide, depth_band, last_change
from layerlens.analysis.estimates import Estimate, Parts
from layerlens.tables.breakdown import breakdown
from layerlens.tables.registry import by_layer, listed, table
from layerlens.trace import Trace
from layerlens.trace.full_model import full_predictions

WINDOWS = (1, 2, 3, 4)
BANDS = ("early", "mid", "late")
FLIP_METRICS = ("flips", "first_flip", "max_run", "earliest_final", "earliest_correct")

Windows = int | Iterable[int] | None


def _if_labelled(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return values if (labels >= 0).all() else np.where(labels >= 0, values, np.nan)


@dataclass(frozen=True)
class _Decided:
    """Per `test` sample, for one window. `prediction`, `agrees` and `correct` are those at the decision layer."""

    layer: np.ndarray
    stable: np.ndarray
    ecsl: np.ndarray
    awf: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    agrees: np.ndarray
    changes_later: np.ndarray

    @property
    def labelled(self) -> np.ndarray:
        return self.label >= 0

    @property
    def correct(self) -> np.ndarray:
        return self.prediction == self.label


def _decided(trace: Trace, k: int) -> _Decided:
    def compute() -> _Decided:
        predictions, labels = trace.readings("test").prediction, trace.labels[trace.rows("test")]
        found = decide(predictions, labels, k)
        prediction = predictions[found.layer, np.arange(len(labels))]
        changes_later = trace.cached("last change", lambda: last_change(predictions)) > found.layer
        agrees = prediction == full_predictions(trace, "test")
        return _Decided(**vars(found), label=labels, prediction=prediction, agrees=agrees, changes_later=changes_later)

    return trace.cached(("decisions", k), compute)


def _by_window(k: Windows, rows_of: Callable[[int], pd.DataFrame]) -> pd.DataFrame:
    frames = [rows_of(window).assign(k=window) for window in listed(k, WINDOWS)]
    frame = pd.concat(frames, ignore_index=True)
    frame.insert(0, "k", frame.pop("k"))
    return frame


@table("decisions")
def decisions(trace: Trace, *, k: Windows = None, by: str | None = None) -> pd.DataFrame:
    """One row per sample and window k. `prediction`, `agrees` and `correct` are those at the decision layer.

    `by` adds each sample's `value`.

    Parameters
    ----------
    trace : Trace
    k : int, or several, optional
        A sample settles where its prediction stands for k more layers. By default 1 to 4.
    by : str, optional
        `class`, `prediction` or a column of the metadata, to divide the samples by.
    """
    ids, divided, frames = trace.ids[trace.rows("test")], breakdown(trace, by), []
    keys = {} if by is None else {"by": by, "value": np.array(divided.values)[divided.parts.part]}
    for window in listed(k, WINDOWS):
        found = _decided(trace, window)
        needing_labels = {"ecsl": found.ecsl, "awf": found.awf, "correct": found.correct}
        columns = {"sample_id": ids, "k": window, **keys, "label": found.label, "decision_layer": found.layer}
        columns |= {"stable": found.stable, "prediction": found.prediction, "agrees": found.agrees}
        columns |= {name: _if_labelled(values, found.label) for name, values in needing_labels.items()}
        frames.append(pd.DataFrame(columns | {"changes_later": found.changes_later}))
    return pd.concat(frames, ignore_index=True)


@table("decisions")
def flips(trace: Trace) -> pd.DataFrame:
    """One row per sample."""
    rows = trace.rows("test")
    found = vars(count_flips(trace.readings("test").prediction, trace.labels[rows]))
    frame = pd.DataFrame(
        {"sample_id": trace.ids[rows], "label": trace.labels[rows]} | {m: found[m] for m in FLIP_METRICS}
    )
    return frame.assign(earliest_correct=_if_labelled(found["earliest_correct"], trace.labels[rows]))


def _labelled_mean(parts: Parts, found: _Decided, values: np.ndarray) -> np.ndarray:
    return parts.among(found.labelled).means(values[found.labelled])


def _counts_by_layer(parts: Parts, layer: np.ndarray, depth: int, among: np.ndarray | None = None) -> np.ndarray:
    """Of shape (parts, layers)."""
    cells = parts.divided(layer, depth)
    return (cells if among is None else cells.among(among)).sizes.reshape(parts.count, depth)


def _shares(counts: np.ndarray) -> np.ndarray:
    total = counts.sum(axis=1, keepdims=True)
    return counts / np.where(total > 0, total, np.nan)


def _after_settling(parts: Parts, found: _Decided) -> dict[str, np.ndarray]:
    """What becomes of the samples that settle. Unlike the paper's columns, these leave out those that never do."""
    settled = parts.among(found.stable)
    return {
        "settled_count": settled.sizes,
        "settled_labelled": parts.among(found.stable & found.labelled).sizes,
        **parts.share(~found.correct, found.stable & found.labelled).columns("settled_wrong"),
        **settled.share(found.agrees[found.stable]).columns("settled_agreement"),
        **settled.share(found.changes_later[found.stable]).columns("changes_later"),
    }


@table("decisions")
def decision_summary(trace: Trace, *, k: Windows = None, by: str | None = None) -> pd.DataFrame:
    """One row per window k, and with `by` per class or value of a metadata column.

    The paper's columns, `mean` to `awf`, count a sample that never settles as deciding at the last layer.
    The `settled_` columns leave those samples out, and the `never_` columns are about them alone.

    Parameters
    ----------
    trace, k, by
        As for `decisions`.
    """
    divided, depth = breakdown(trace, by), len(trace.layers)
    parts, layers = divided.parts, np.arange(depth)
    in_band = depth_band(layers, depth)[:, None] == np.arange(len(BANDS))

    def rows_of(window: int) -> pd.DataFrame:
        found = _decided(trace, window)
        counts, sizes = _counts_by_layer(parts, found.layer, depth), parts.sizes[:, None]
        settled = _counts_by_layer(parts, found.layer, depth, found.stable)
        mean, so_far = parts.means(found.layer), counts.cumsum(axis=1)
        settled_so_far = settled.cumsum(axis=1) / sizes
        half, has_half = (settled_so_far >= 0.5).argmax(axis=1), settled_so_far[:, -1] >= 0.5
        return divided.frame(
            samples=parts.sizes,
            mean=mean,
            median=((2 * so_far < sizes).sum(axis=1) + (2 * so_far <= sizes).sum(axis=1)) / 2,
            sd=np.sqrt(parts.means((found.layer - mean[parts.part]) ** 2)),
            **parts.share(~found.stable).columns("never_stable"),
            **dict(zip(BANDS, (counts @ in_band / sizes).T, strict=True)),
            agreement=parts.means(found.agrees),
            sbw=_labelled_mean(parts, found, ~found.correct),
            ecsl=_labelled_mean(parts, found, found.ecsl),
            awf=_labelled_mean(parts, found, found.awf),
            **_after_settling(parts, found),
            **parts.mean(found.layer, found.stable).within(0, len(trace.layers) - 1).columns("settled_layer"),
            **{f"settled_{band}": share for band, share in zip(BANDS, (settled @ in_band / sizes).T, strict=True)},
            half_layer=np.where(has_half, half, np.nan),
            **_where(has_half, parts.share(found.stable & (found.layer <= half[parts.part]))).columns("half_share"),
            never_count=parts.sizes - settled.sum(axis=1),
            **parts.share(~found.correct, ~found.stable & found.labelled).columns("never_wrong"),
        )

    return _by_window(k, rows_of)


@table("decisions")
def decisions_by(trace: Trace, by: str, *, k: Windows = None) -> pd.DataFrame:
    """`decision_summary`, for each class or value of a metadata column.

    Parameters
    ----------
    trace, by, k
        As for `decisions`.
    """
    return decision_summary(trace, k=k, by=by)


def _where(holds: np.ndarray, estimate: Estimate) -> Estimate:
    return Estimate(*(np.where(holds, values, np.nan) for values in estimate))


@table("decisions")
def decision_layers(trace: Trace, *, k: Windows = None, by: str | None = None) -> pd.DataFrame:
    """One row per window k and layer, and with `by` per class or value of a metadata column.

    In the paper's columns, `count` to `awf_share`, the last layer holds the samples that never settle.
    The `settled_` columns leave them out, and `never_share` is theirs.

    Parameters
    ----------
    trace, k, by
        As for `decisions`.
    """
    divided, depth = breakdown(trace, by), len(trace.layers)
    parts, layers = divided.parts, np.arange(depth)

    def rows_of(window: int) -> pd.DataFrame:
        found = _decided(trace, window)
        cells, counts = parts.divided(found.layer, depth), _counts_by_layer(parts, found.layer, depth)
        settles_at = np.where(found.stable, found.layer, depth)
        return divided.frame(
            by_layer(trace, band=np.array(BANDS)[depth_band(layers, depth)]),
            samples=np.repeat(parts.sizes, depth),
            count=counts.ravel(),
            share=_shares(counts).ravel(),
            cumulative=_shares(counts).cumsum(axis=1).ravel(),
            agreement=cells.means(found.agrees),
            sbw=_labelled_mean(cells, found, ~found.correct),
            ecsl_share=_shares(_counts_by_layer(parts, found.ecsl, depth, found.labelled)).ravel(),
            awf_share=_shares(_counts_by_layer(parts, found.awf, depth, found.labelled)).ravel(),
            **parts.share(settles_at == layers[:, None]).columns("settled_share"),
            **parts.share(settles_at <= layers[:, None]).columns("settled_cumulative"),
            **_after_settling(cells, found),
            never_share=np.repeat(parts.means(~found.stable), depth),
        )

    return _by_window(k, rows_of)


@table("decisions")
def flip_summary(trace: Trace) -> pd.DataFrame:
    """One row per column of `flips`."""
    values = flips(trace)[list(FLIP_METRICS)].dropna(axis="columns", how="all")
    summary = pd.DataFrame({"mean": values.mean(), "median": values.median(), "sd": values.std(ddof=0)})
    return summary.rename_axis("metric").reset_index()


@table("decisions")
def decision_classes(trace: Trace, *, k: Windows = None) -> pd.DataFrame:
    """One row per window k and class, with the means over its samples. `accuracy` is the last layer's.

    Parameters
    ----------
    trace, k
        As for `decisions`.
    """
    trace.required_rows("test", labelled=True)
    labels, flipped = trace.labels[trace.rows("test")], flips(trace)
    present = np.unique(labels[labels >= 0])
    # Unlabelled samples are one more part, which has no row.
    place = np.where(labels >= 0, np.searchsorted(present, labels), len(present))
    parts = breakdown(trace, None).parts.divided(place, len(present) + 1)

    def rows_of(window: int) -> pd.DataFrame:
        found = _decided(trace, window)
        columns = {
            "samples": parts.sizes,
            **parts.share(trace.readings("test").label_rank[-1] == 0).columns("accuracy"),
            "decision_layer": parts.means(found.layer),
            **parts.share(~found.stable).columns("never_stable"),
            "sbw": parts.means(~found.correct),
            "ecsl": parts.means(found.ecsl),
            "awf": parts.means(found.awf),
            **{name: parts.means(flipped[name].to_numpy()) for name in FLIP_METRICS},
            **_after_settling(parts, found),
            **parts.mean(found.layer, found.stable).within(0, len(trace.layers) - 1).columns("settled_layer"),
        }
        keys = {"label": present, "class": np.array(trace.classes)[present]}
        return pd.DataFrame(keys | {name: values[:-1] for name, values in columns.items()})

    return _by_window(k, rows_of)
