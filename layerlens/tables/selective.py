"""Whether confidence finds the errors: what is gained by answering only the most confident samples."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from layerlens.analysis.selective import Ranking
from layerlens.analysis.uncertainty import Bootstrap, wilson_interval
from layerlens.tables.calibration import resampling, tested
from layerlens.tables.registry import by_layer, table
from layerlens.trace import Trace

COVERAGES = 100


def _rankings(trace: Trace) -> Iterator[Ranking]:
    readings = tested(trace)
    return map(Ranking, readings.confidence, readings.label_rank == 0)


@table("calibration")
def selective(trace: Trace, *, seed: int = 0) -> pd.DataFrame:
    """One row per layer: the area under its risk-coverage curve, and the AUROC of confidence for being right.

    Parameters
    ----------
    trace : Trace
    seed : int
        Decides the resamples behind the intervals.
    """
    bootstrap = resampling(trace, seed)
    rows = [
        {
            "samples": len(ranking.risk),
            "error": ranking.risk[-1],
            **_with_interval("aurc", ranking.aurc, ranking.aurc_influence(), bootstrap),
            "aurc_best": ranking.best_aurc,
            **_with_interval("auroc", ranking.auroc, ranking.auroc_influence(), bootstrap),
        }
        for ranking in _rankings(trace)
    ]
    return by_layer(trace).join(pd.DataFrame(rows))


def _with_interval(name: str, value: float, influence: np.ndarray, bootstrap: Bootstrap) -> dict[str, float]:
    low, high = np.array(bootstrap.interval(influence)) - influence.mean()
    if 0 < value < 1:
        # In log-odds, since an area near 0 or 1 can only be far off on the other side.
        shifts = np.clip(np.array([low, high]) / (value * (1 - value)), -30, 30)
        low, high = 1 / (1 + (1 - value) / value * np.exp(-shifts))
    else:
        # No resample can move it, which shows nothing about its precision.
        low = high = np.nan
    return {name: value, f"{name}_low": low, f"{name}_high": high}


@table("calibration")
def risk_coverage(trace: Trace) -> pd.DataFrame:
    """One row per layer and coverage, in steps of 1%: the error among that share of the most confident samples.

    Parameters
    ----------
    trace : Trace
    """
    bootstrap = resampling(trace)
    samples = len(bootstrap.ids)
    kept = np.unique(-(-np.arange(1, COVERAGES + 1) * samples // COVERAGES))
    curves = [
        (ranking.confidence[kept - 1], ranking.risk[kept - 1].clip(0, 1), _worth(ranking, kept, bootstrap))
        for ranking in _rankings(trace)
    ]
    threshold, risk, worth = np.concatenate(curves, axis=1)
    low, high = wilson_interval(risk, worth)
    frame = by_layer(trace).loc[lambda rows: rows.index.repeat(len(kept))].reset_index(drop=True)
    kept = np.tile(kept, len(trace.layers))
    columns = {"threshold": threshold, "risk": risk, "risk_low": low, "risk_high": high}
    return frame.assign(coverage=kept / samples, samples=kept, **columns)


def _worth(ranking: Ranking, kept: np.ndarray, bootstrap: Bootstrap) -> np.ndarray:
    """How many independent samples the most confident `kept` are worth, judged by how the groups' errors vary."""
    if not bootstrap.is_grouped:
        return kept
    step = np.searchsorted(kept, np.arange(len(ranking.order)), side="right")
    # In lots of whole groups, to bound the work. Samples that share only a lot are independent, and add no variance.
    cells = step * bootstrap.lots + bootstrap.lot[ranking.order]
    counts, mistakes = (
        np.bincount(cells, weights, len(kept) * bootstrap.lots).reshape(len(kept), -1).cumsum(axis=0)
        for weights in (None, ranking.wrong)
    )
    risk = mistakes.sum(axis=1) / kept
    variance = ((mistakes - risk[:, None] * counts) ** 2).sum(axis=1)
    measured = kept**2 * risk * (1 - risk) / np.where(variance > 1e-9, variance, np.nan)
    # With nothing to judge by, the samples of a group count as copies.
    groups = np.searchsorted(np.sort(np.unique(bootstrap.unit[ranking.order], return_index=True)[1]), kept)
    return np.where(np.isnan(measured), groups, np.minimum(measured, kept))
