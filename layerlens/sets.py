"""Prediction sets and intervals for the samples of a trace, fitted on its `cal` split."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis import avcs, conformal, intervals, nested, raps
from layerlens.analysis.conformal import CalibrationPasses, SetRule
from layerlens.analysis.intervals import Intervals
from layerlens.analysis.seeding import sample_keys
from layerlens.errors import LayerlensError, require_choice
from layerlens.trace import BaseTrace, RegressionTrace, Trace
from layerlens.trace.folder.logits import Block

SET_METHODS: dict[str, Callable[[CalibrationPasses, float], SetRule]] = {
    "avcs": avcs.fit_avcs,
    "raps": raps.fit_raps,
    "raps-intersected": raps.fit_raps,
    "nested": nested.fit_nested,
    "nested-by-class": nested.fit_nested_by_class,
}
INTERVAL_METHODS = ("avcs", "bayes", "bayes-intersected", "nested")


def _keys(trace: BaseTrace, seed: int) -> np.ndarray:
    return trace.cached(("set keys", seed), lambda: sample_keys(trace.ids, seed, "sets"))


def _calibration(trace: Trace, seed: int) -> CalibrationPasses:
    keys, rows = _keys(trace, seed), trace.required_rows("cal", labelled=True)

    def each(function: conformal.OfBlock) -> Iterator[np.ndarray]:
        def of_block(block: Block, logits: np.ndarray) -> np.ndarray | None:
            known = trace.labels[block.rows] >= 0
            logits, labelled = (logits, block.rows) if known.all() else (logits[:, known], block.rows[known])
            return function(logits, trace.labels[labelled], keys[labelled]) if len(labelled) else None

        parts = trace.map_blocks(of_block, trace.wide_blocks("cal"))
        return (part for part in parts if part is not None)

    return CalibrationPasses(each, trace.labels[rows], keys[rows], len(trace.layers), len(trace.classes))


@dataclass(frozen=True)
class PredictionSets:
    """One method's sets, computed from the logits when they are asked for."""

    trace: Trace
    rule: SetRule
    keys: np.ndarray

    @property
    def settings(self) -> dict[str, Any]:
        """What was fitted on `cal`."""
        return self.rule.settings

    def mask(self, split: str | None = "test") -> np.ndarray:
        """Booleans of shape (layers, samples, classes): whether the class is in the set."""
        return self.trace.assemble(lambda logits, rows: self.rule.sets(logits, self.keys[rows]), split, bool)

    def frame(self, sample_ids: Iterable[Any] | None = None) -> pd.DataFrame:
        """One row per sample and layer, with the names of the classes in its set. By default, all of `test`."""
        trace, rows = self.trace, _rows_of(self.trace, sample_ids)
        names = np.array(trace.classes, object)
        found: dict[int, list[list[str]]] = {}
        for part, mask in self._masks(rows):
            by_sample = mask.swapaxes(0, 1)
            found |= {
                row: [names[of_layer].tolist() for of_layer in masks]
                for row, masks in zip(part, by_sample, strict=True)
            }
        frame = _sample_layers(trace, rows)
        frame["label"] = np.repeat(np.array([*names, None])[trace.labels[rows]], len(trace.layers))
        frame["classes"] = [members for row in rows for members in found[row]]
        return frame.assign(size=frame["classes"].map(len))

    def _masks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        wanted = np.isin(np.arange(len(self.trace)), rows)

        def of_block(block: Block, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            here = wanted[block.rows]
            return block.rows[here], self.rule.sets(logits[:, here], self.keys[block.rows[here]])

        return self.trace.map_blocks(of_block, [block for block in self.trace.blocks if wanted[block.rows].any()])


@dataclass(frozen=True)
class PredictionIntervals:
    """One method's intervals: `bounds.lower` and `bounds.upper` have shape (layers, samples)."""

    trace: RegressionTrace
    bounds: Intervals
    settings: dict[str, Any]

    def frame(self, sample_ids: Iterable[Any] | None = None) -> pd.DataFrame:
        """One row per sample and layer. An empty interval has NaN ends. By default, all of `test`."""
        rows, bounds = _rows_of(self.trace, sample_ids), self.bounds
        columns = {"mean": self.trace.mean, "lower": bounds.lower, "upper": bounds.upper, "empty": bounds.empty}
        return _sample_layers(self.trace, rows).assign(
            target=np.repeat(self.trace.targets[rows], len(self.trace.layers)),
            **{name: values[:, rows].T.ravel() for name, values in columns.items()},
        )


def prediction_sets(
    trace: Trace | RegressionTrace, method: str = "nested", *, alpha: float = 0.05, sequences: int = 1, seed: int = 0
) -> PredictionSets | PredictionIntervals:
    """Sets of classes, or intervals for a regression trace, that should hold the truth 1 - alpha of the time.

    Parameters
    ----------
    trace : Trace or RegressionTrace
        The sets are fitted on its `cal` samples.
    method : str
        `nested`, `nested-by-class` (which covers each class on its own), `avcs`, `raps` or `raps-intersected`.
        For regression, `nested`, `avcs`, `bayes` or `bayes-intersected`.
    alpha : float
        The share of samples whose truth may be missed.
    sequences : int
        How many independent `avcs` sequences a regression interval intersects.
    seed : int
        Decides the methods' random draws.
    """
    conformal.require_level(alpha)
    if isinstance(trace, RegressionTrace):
        return fit_intervals(trace, method, alpha, sequences, seed)
    return fit_sets(trace, method, alpha, seed)


def fit_sets(trace: Trace, method: str, alpha: float, seed: int) -> PredictionSets:
    require_choice("method", method, SET_METHODS)
    if method == "avcs":
        trace.require_raw("AVCS")
    fit, cal = SET_METHODS[method], trace.cached(("calibration passes", seed), lambda: _calibration(trace, seed))
    rule = trace.cached((fit, alpha, seed), lambda: fit(cal, alpha))
    return PredictionSets(
        trace, replace(rule, intersect=True) if method.endswith("-intersected") else rule, _keys(trace, seed)
    )


def fit_intervals(trace: RegressionTrace, method: str, alpha: float, sequences: int, seed: int) -> PredictionIntervals:
    require_choice("method", method, INTERVAL_METHODS)
    mean, sd = trace.mean, np.sqrt(trace.variance + trace.noise[:, None])
    if method == "avcs":
        if sequences < 1:
            raise LayerlensError(f"Expected at least 1 sequence, but got {sequences}.")
        bounds = intervals.avcs_intervals(mean, trace.variance, trace.noise, _keys(trace, seed), alpha, sequences)
        return PredictionIntervals(trace, bounds, {"sequences": sequences})
    if method == "nested":
        rows = trace.required_rows("cal", labelled=True)
        threshold = intervals.nested_threshold(mean[:, rows], sd[:, rows], trace.targets[rows], alpha)
        bounds = Intervals(mean - threshold * sd, mean + threshold * sd).intersected()
        return PredictionIntervals(trace, bounds, {"threshold": threshold})
    bounds = intervals.bayesian_intervals(mean, sd, alpha)
    return PredictionIntervals(trace, bounds if method == "bayes" else bounds.intersected(), {})


def _rows_of(trace: BaseTrace, sample_ids: Iterable[Any] | None) -> np.ndarray:
    if sample_ids is None:
        return trace.required_rows("test")
    wanted = [str(name) for name in ([sample_ids] if np.isscalar(sample_ids) else sample_ids)]
    rows = pd.Index(trace.ids.astype(str)).get_indexer(wanted)
    if (rows < 0).any():
        raise LayerlensError(f"The trace has no sample {wanted[rows.argmin()]}. Its ids look like {trace.ids[0]}.")
    return rows


def _sample_layers(trace: BaseTrace, rows: np.ndarray) -> pd.DataFrame:
    depth = len(trace.layers)
    return pd.DataFrame(
        {
            "sample_id": np.repeat(trace.ids[rows], depth),
            "split": np.repeat(trace.split[rows], depth),
            "layer": np.tile(np.arange(depth), len(rows)),
            "name": np.tile(trace.layers, len(rows)),
        }
    )
