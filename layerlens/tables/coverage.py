"""The measured coverage and size of prediction sets and intervals, beside the level asked for."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from layerlens.analysis.conformal import at_label, require_level, running_intersection
from layerlens.analysis.intervals import Intervals
from layerlens.analysis.rows import count_true
from layerlens.analysis.seeding import seeded_order
from layerlens.errors import NotApplicable
from layerlens.sets import INTERVAL_METHODS, SET_METHODS, PredictionSets, fit_intervals, prediction_sets
from layerlens.tables.breakdown import Breakdown, breakdown
from layerlens.tables.registry import Omissions, by_layer, listed, table
from layerlens.trace import BaseTrace, RegressionTrace, Trace
from layerlens.trace.folder.logits import Block

BAND_SAMPLES = 2000

Methods = str | Iterable[str] | None


class _Measured(NamedTuple):
    """One method's sets, as (layers, `test` samples). `common` is the size of the intersection with all earlier."""

    covered: np.ndarray
    size: np.ndarray
    common: np.ndarray
    empty: np.ndarray


def _measure(mask: np.ndarray, labels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Whether each set holds its label, and its size. Then the same for the running intersections."""
    common = running_intersection(mask)
    masks = [mask] if np.array_equal(mask, common) else [mask, common]
    measured = [(at_label(each, labels), count_true(each)) for each in masks]
    return [measured[0], measured[-1]]


def _measure_sets(trace: Trace, fitted: list[PredictionSets]) -> list[_Measured]:
    """All methods share one pass over the logits."""
    rows, count = trace.rows("test"), np.min_scalar_type(len(trace.classes))
    shape = len(trace.layers), len(rows)
    results = [_Measured(*(np.empty(shape, dtype) for dtype in (bool, count, count, bool))) for _ in fitted]

    def of_block(block: Block, logits: np.ndarray) -> None:
        labels, start = trace.labels[block.rows], np.searchsorted(rows, block.rows[0])
        keys = {method.rule.members: method.keys[block.rows] for method in fitted}
        for members, block_keys in keys.items():
            found, measured = members(logits, block_keys), None
            for rule, result in zip((method.rule for method in fitted), results, strict=True):
                if rule.members == members:
                    if measured is None or rule.limit is not None:
                        measured = _measure(rule.mask(found), labels)
                    covered, size = measured[rule.intersect]
                    for column, values in zip(result, (covered, size, measured[1][1], size == 0), strict=True):
                        column[:, start : start + len(labels)] = values

    list(trace.map_blocks(of_block, trace.wide_blocks("test")))
    return results


def _measure_intervals(trace: RegressionTrace, bounds: Intervals) -> _Measured:
    columns = bounds.contains(trace.targets), bounds.width, bounds.intersected().width, bounds.empty
    return _Measured(*(values[:, trace.rows("test")] for values in columns))


def _summary(trace: BaseTrace, divided: Breakdown, measured: _Measured, alpha: float) -> pd.DataFrame:
    parts, labelled, (covered, size, common, empty) = divided.parts, trace.has_answer[trace.rows("test")], measured
    consistency = np.divide(common, size, out=np.ones(size.shape), where=size > common)
    # Intervals can be infinitely wide, and their mean width then has no interval.
    with np.errstate(invalid="ignore"):
        sizes = parts.mean(size).within(0, len(trace.classes) if isinstance(trace, Trace) else np.inf)
    return divided.frame(
        by_layer(trace, level=1 - alpha),
        samples=np.repeat(parts.sizes, len(size)),
        labelled=np.repeat(parts.among(labelled).sizes, len(size)),
        **parts.share(covered, labelled).columns("coverage"),
        **sizes.columns("size"),
        consistency=parts.means(consistency).T.ravel(),
        empty=parts.means(empty).T.ravel(),
    )


@table("sets", regression=True)
def sets(
    trace: Trace | RegressionTrace,
    *,
    method: Methods = None,
    alpha: float = 0.05,
    sequences: int = 1,
    seed: int = 0,
    by: str | None = None,
) -> pd.DataFrame:
    """One row per method and layer, and with `by` per class or value of a metadata column.

    `size` is a count of classes, or an interval's width. The sets are always fitted on all of `cal`.

    Parameters
    ----------
    trace : Trace or RegressionTrace
    method : str, or several, optional
        Any of those of `prediction_sets`. By default, all.
    alpha : float
        The share of samples whose truth may be missed.
    sequences : int
        How many independent `avcs` sequences a regression interval intersects.
    seed : int
        Decides the methods' random draws.
    by : str, optional
        `class`, `prediction` or a column of the metadata, to divide the samples by.
    """
    require_level(alpha)
    omissions, divided = Omissions(), breakdown(trace, by)
    fitted: dict[str, Any] = {}
    for name in listed(method, SET_METHODS if isinstance(trace, Trace) else INTERVAL_METHODS):
        with omissions.attempt(name):
            fitted[name] = prediction_sets(trace, name, alpha=alpha, sequences=sequences, seed=seed)
    if isinstance(trace, RegressionTrace):
        measured = [_measure_intervals(trace, each.bounds) for each in fitted.values()]
    else:
        key, methods = ("measured sets", *fitted, alpha, seed), list(fitted.values())
        measured = trace.cached(key, lambda: _measure_sets(trace, methods)) if fitted else []
    frames = []
    for (name, result), of_method in zip(fitted.items(), measured, strict=True):
        frames.append(_summary(trace, divided, of_method, alpha))
        frames[-1].insert(0, "method", name)
        if by is None:
            frames[-1]["settings"] = json.dumps(result.settings)
    return omissions.join(frames)


@table("sets", regression=True)
def sets_by(
    trace: Trace | RegressionTrace,
    by: str,
    *,
    method: Methods = None,
    alpha: float = 0.05,
    sequences: int = 1,
    seed: int = 0,
) -> pd.DataFrame:
    """`sets`, for each class or value of a metadata column.

    Parameters
    ----------
    trace, by, method, alpha, sequences, seed
        As for `sets`.
    """
    return sets(trace, method=method, alpha=alpha, sequences=sequences, seed=seed, by=by)


@table("sets", regression=True, when=lambda trace: isinstance(trace, RegressionTrace))
def intervals(trace: RegressionTrace, *, alpha: float = 0.05, sequences: int = 1, seed: int = 0) -> pd.DataFrame:
    """One row per method, layer and each of up to 2,000 samples. `x` is the input, if that is one number.

    Parameters
    ----------
    trace, alpha, sequences, seed
        As for `sets`.
    """
    if not isinstance(trace, RegressionTrace):
        raise NotApplicable("it is for regression; `layerlens.prediction_sets` gives a classifier's sets")
    require_level(alpha)
    rows = trace.rows("test")
    rows = rows[np.sort(seeded_order(trace.ids[rows], seed, "intervals")[:BAND_SAMPLES])]
    omissions, frames = Omissions(), []
    for name in INTERVAL_METHODS:
        with omissions.attempt(name):
            frames.append(fit_intervals(trace, name, alpha, sequences, seed).frame(trace.ids[rows]))
            frames[-1].insert(0, "method", name)
            frames[-1]["x"] = np.nan if trace.x is None else np.repeat(trace.x[rows], len(trace.layers))
    return omissions.join(frames)
