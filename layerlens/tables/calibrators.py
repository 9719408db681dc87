"""The calibration study: every measure, at every layer, before and after each calibrator."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from layerlens.analysis.calibration import Binning, debiased_ece, smooth_ece
from layerlens.analysis.calibrators import CALIBRATORS
from layerlens.analysis.classwise import ClassGaps, Entries
from layerlens.analysis.estimates import Parts
from layerlens.analysis.parallel import spans
from layerlens.analysis.softmax import Readings
from layerlens.analysis.uncertainty import Bootstrap
from layerlens.errors import require_choice
from layerlens.tables.breakdown import breakdown
from layerlens.tables.calibration import ece_columns, resampling, tested
from layerlens.tables.registry import Omissions, listed, table
from layerlens.trace import Trace
from layerlens.trace.folder.logits import BLOCK_VALUES, Block

NONE = "none"
# The class-wise ECE keeps a total per calibrator, layer, part, class and bin.
MOST_TOTALS = 1 << 26


@table("calibrators")
def calibration(
    trace: Trace,
    by: str | None = None,
    *,
    calibrator: str | Iterable[str] | None = None,
    bins: int = 15,
    binning: Binning = "width",
    seed: int = 0,
) -> pd.DataFrame:
    """One row per calibrator and layer. Calibrators are fitted on all of `cal`, and measured on `test`.

    Parameters
    ----------
    trace : Trace
    by : str, optional
        `class`, `prediction` or a column of the metadata: one such table for each of its values.
    calibrator : str, or several, optional
        Which to put beside `none`. By default `temperature`, `vector`, `isotonic`, and any of your own.
    bins, binning, seed
        As for `layers`.
    """
    rows, divided, omissions = trace.required_rows("test", labelled=True), breakdown(trace, by), Omissions()
    parts = divided.parts.among(trace.has_answer[trace.rows("test")])
    traces = _calibrated(trace, listed(calibrator, CALIBRATORS), omissions)
    is_by_label = by in ("class", "label") and by not in list(() if trace.metadata is None else trace.metadata)
    classwise = {name: np.full((parts.count, len(trace.layers)), np.nan) for name in traces}
    if is_by_label:
        omissions["the noise floor and class-wise ECE by class"] = (
            "even a calibrated model is not calibrated within one true class. Divide by `prediction` to test that"
        )
    elif len(traces) * len(trace.layers) * parts.count * len(trace.classes) * bins > MOST_TOTALS:
        omissions["class-wise ECE"] = "it would take too much memory with this many classes, bins and values"
    else:
        with omissions.attempt("class-wise ECE"):
            classwise = _classwise(traces, parts, bins)
    readings, frames = {name: tested(each) for name, each in traces.items()}, []
    for part in np.flatnonzero(parts.sizes):
        members = np.flatnonzero(parts.part == part)
        units = None if parts.units is None else parts.units[members]
        bootstrap = resampling(trace, seed) if by is None else Bootstrap(trace.ids[rows[members]], units, seed)
        own = readings if by is None else {name: each.take(members) for name, each in readings.items()}
        keys = {} if by is None else {"by": by, "value": divided.values[part]}
        columns = {
            **keys,
            "layer": np.tile(np.arange(len(trace.layers)), len(traces)),
            "name": trace.layers * len(traces),
            "calibrator": np.repeat(list(traces), len(trace.layers)),
            "samples": len(members),
            **_measures(list(own.values()), Parts(0 * members, 1, units), bootstrap, bins, binning, not is_by_label),
            "ece_classwise": np.concatenate([errors[part] for errors in classwise.values()]),
            **_scores(list(own.values()), bootstrap),
        }
        frames.append(pd.DataFrame(columns))
    return omissions.join(frames)


def _calibrated(trace: Trace, names: list[str], omissions: Omissions) -> dict[str, Trace]:
    traces = {}
    for name in names:
        require_choice("calibrator", name, [NONE, *CALIBRATORS])
        if name != NONE:
            with omissions.attempt(f"the calibrator {name}"):
                traces[name] = trace.calibrated(name)
    if trace.blocks:
        _in_large_blocks(trace).read_together(list(traces.values()), "test")
    return {NONE: trace, **traces}


def _measures(
    readings: list[Readings], samples: Parts, bootstrap: Bootstrap, bins: int, binning: Binning, with_floor: bool
) -> dict[str, np.ndarray]:
    """Those of the top confidence, for each calibrator's layers in turn."""
    confidence = np.concatenate([each.confidence for each in readings])
    correct = np.concatenate([each.label_rank == 0 for each in readings])
    return {
        **samples.share(correct).columns("accuracy"),
        "confidence": confidence.mean(axis=1),
        **ece_columns(confidence, correct, bootstrap, bins, binning, with_floor),
        "ece_debiased": np.array([debiased_ece(*layer, bins) for layer in zip(confidence, correct, strict=True)]),
        "ece_smooth": np.array(list(map(smooth_ece, confidence, correct))),
    }


def _scores(readings: list[Readings], bootstrap: Bootstrap) -> dict[str, np.ndarray]:
    """The proper scores, and the calibrators compared by NLL. The first of the `readings` is uncalibrated."""
    nll, brier = -np.stack([each.label_logprob for each in readings]), np.stack([each.brier for each in readings])
    mean = nll.mean(axis=2, dtype=float)
    best = nll[mean.argmin(axis=0), np.arange(nll.shape[1])]
    with np.errstate(invalid="ignore"):
        # A masked label has an infinite NLL, and so no difference.
        values = {"nll": nll, "brier": brier, "nll_change": nll - nll[0], "nll_excess": nll - best}
        columns: dict[str, np.ndarray] = {}
        for name, each in values.items():
            low, high = bootstrap.interval(each)
            columns |= {name: each.mean(axis=2, dtype=float), f"{name}_low": low, f"{name}_high": high}
    return {name: column.ravel() for name, column in columns.items()}


def _classwise(traces: dict[str, Trace], parts: Parts, bins: int) -> dict[str, np.ndarray]:
    """Each calibrator's class-wise ECE, as (parts, layers), from one pass over the logits."""
    trace = traces[NONE]
    trace.require_logits()
    part_of = np.full(len(trace), -1)
    part_of[trace.rows("test", labelled=True)] = parts.part
    gaps = {
        (name, layer): ClassGaps(parts.count, len(trace.classes), bins)
        for name in traces
        for layer in range(len(trace.layers))
    }

    def measure(block: Block, logits: np.ndarray) -> list[list[Entries]]:
        known, measured = part_of[block.rows] >= 0, []
        labels, part = trace.labels[block.rows[known]], part_of[block.rows[known]]
        for name, each in traces.items():
            new = each.transform(logits, block.rows) if name != NONE and each.transform else logits
            new = new if known.all() else new[:, known]
            measured += [gaps[name, layer].measure(scores, labels, part) for layer, scores in enumerate(new)]
        return measured

    for measured in _in_large_blocks(trace).map_blocks(measure, "test"):
        for each, entries in zip(gaps.values(), measured, strict=True):
            each.add(entries)
    errors = np.array([each.absolute() for each in gaps.values()]) / np.maximum(parts.sizes, 1)
    return dict(zip(traces, errors.reshape(len(traces), len(trace.layers), -1).swapaxes(1, 2), strict=True))


def _in_large_blocks(trace: Trace) -> Trace:
    """To read `test` with. Calibrators are called per layer and block, and a deep trace's blocks hold few samples."""

    def read(blocks: list[Block]) -> np.ndarray:
        return blocks[0].read() if len(blocks) == 1 else np.concatenate([block.read() for block in blocks], axis=1)

    small = [block for block in trace.blocks if block.split == "test"]
    values = len(trace.layers) * max(len(block.rows) for block in small) * len(trace.classes)
    runs = [small[span] for span in spans(len(small), BLOCK_VALUES // values)]
    large = [Block("test", np.concatenate([block.rows for block in run]), partial(read, run)) for run in runs]
    return replace(trace, blocks=tuple(large))
