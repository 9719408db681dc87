"""The measured coverage and size of prediction sets and intervals, beside the level asked for."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.conformal import at_label, require_level, running_intersection
from layerlens.analysis.rows import count_true
from layerlens.analysis.seeding import seeded_order
from layerlens.errors import NotApplicable
from layerlens.sets import INTERVAL_METHODS, SET_METHODS, PredictionSets, fit_intervals, prediction_sets
from layerlens.tables.registry import Omissions, by_layer, listed, table
from layerlens.trace import RegressionTrace, Trace
from layerlens.trace.folder.logits import Block

BAND_SAMPLES = 2000


def _totals(covered: np.ndarray, size: np.ndarray, common: np.ndarray, empty: np.ndarray) -> np.ndarray:
    """`common` is the size of the intersection with all earlier sets."""
    consistency = np.divide(common, size, out=np.ones(size.shape), where=size > common)
    return np.array([values.sum(axis=1, dtype=float) for values in (covered, size, consistency, empty)])


def _measure(mask: np.ndarray, labels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Whether each set holds its label, and its size. Then the same for the running intersections."""
    common = running_intersection(mask)
    masks = [mask] if np.array_equal(mask, common) else [mask, common]
    measured = [(at_label(each, labels) & (labels >= 0), count_true(each)) for each in masks]
    return [measured[0], measured[-1]]


def _set_totals(trace: Trace, fitted: list[PredictionSets]) -> np.ndarray:
    """All methods share one pass over the logits."""

    def of_block(block: Block, logits: np.ndarray) -> list[np.ndarray]:
        labels, totals = trace.labels[block.rows], []
        shared = {method.rule.members: method.keys[block.rows] for method in fitted}
        measured = {members: _measure(members(logits, keys), labels) for members, keys in shared.items()}
        for rule in (method.rule for method in fitted):
            plain, common = measured[rule.members]
            covered, size = common if rule.intersect else plain
            totals.append(_totals(covered, size, common[1], size == 0))
        return totals

    return np.sum(list(trace.map_blocks(of_block, "test")), axis=0)


@table("sets", regression=True)
def sets(
    trace: Trace | RegressionTrace,
    *,
    method: str | Iterable[str] | None = None,
    alpha: float = 0.05,
    sequences: int = 1,
    seed: int = 0,
) -> pd.DataFrame:
    """One row per method and layer. `size` is a count of classes, or an interval's width."""
    require_level(alpha)
    omissions, rows = Omissions(), trace.rows("test")
    fitted: dict[str, Any] = {}
    for name in listed(method, SET_METHODS if isinstance(trace, Trace) else INTERVAL_METHODS):
        with omissions.attempt(name):
            fitted[name] = prediction_sets(trace, name, alpha=alpha, sequences=sequences, seed=seed)
    if isinstance(trace, Trace):
        totals = list(_set_totals(trace, list(fitted.values()))) if fitted else []
    else:
        per_sample = (
            (bounds.contains(trace.targets), bounds.width, bounds.intersected().width, bounds.empty)
            for bounds in (intervals.bounds for intervals in fitted.values())
        )
        totals = [_totals(*(values[:, rows] for values in columns)) for columns in per_sample]
    labelled, frames = trace.has_answer[rows].sum() or np.nan, []
    for (name, result), (covered, *others) in zip(fitted.items(), totals, strict=True):
        means = dict(zip(("size", "consistency", "empty"), np.array(others) / len(rows), strict=True))
        frames.append(by_layer(trace, level=1 - alpha, coverage=covered / labelled, **means))
        frames[-1].insert(0, "method", name)
        frames[-1]["settings"] = json.dumps(result.settings)
    return omissions.join(frames)


@table("sets", regression=True, when=lambda trace: isinstance(trace, RegressionTrace))
def intervals(trace: RegressionTrace, *, alpha: float = 0.05, sequences: int = 1, seed: int = 0) -> pd.DataFrame:
    """One row per method, layer and each of up to 2,000 samples. `x` is the input, if that is one number."""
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
