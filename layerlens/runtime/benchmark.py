"""`bench`: the clock time of a policy, the full model and the best plain cut, taking turns on the same inputs."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from layerlens.analysis.parallel import spans
from layerlens.data.classes import relabel
from layerlens.data.source import Source
from layerlens.data.splits import limited
from layerlens.devices import describe, synchronise
from layerlens.errors import LayerlensError
from layerlens.planning.policy import planned_for
from layerlens.progress import note, progress
from layerlens.runtime.deciders import decider_for
from layerlens.runtime.model import EarlyExitModel, Prediction
from layerlens.runtime.prediction import inputs_of, open_inputs
from layerlens.tables.certificate import best_plain_cut
from layerlens.trace.folder.latency import replace_latency

TURN_BYTES, MAX_TURN = 300 << 20, 1024
SHORT_TURN_SECONDS = 1
LATENCY_SAMPLES = 200


def bench(
    model: EarlyExitModel, data: str | Path, *, limit: int | None = None, label: str | None = None
) -> dict[str, Any]:
    """Measure on the run's `test` samples in `data`. Decoding is left out: it is the same for all three.

    Unless the policy is from another file, the result is also kept as a row of RUN/tables/latency.parquet.
    """
    trace, decider = model.trace, model.decider
    source = limited(_tested(model, open_inputs(model, data, label)), limit, seed=0)
    cuts = {"full": len(trace.layers) - 1, "cut": best_plain_cut(trace, decider.certified or decider.exits("cal"))}
    models = {"": model}
    for name, layer in cuts.items():
        if layer is not None:
            plain = decider_for(trace, "static", None, layer)
            models[f"{name}_"] = EarlyExitModel(
                model.network, list(model.heads), trace, plain, batch_size=model.batch_size
            )
    seconds, answers = _throughput(models, source)
    latencies = _latency(models, limited(source, LATENCY_SAMPLES, seed=0))
    costs, exits = trace.times or trace.costs, decider.exits("test")
    predicted = costs.plain * costs.cut_at(len(trace.layers) - 1) / costs.at_exits(decider.layers)[exits].mean()
    result: dict[str, Any] = {"policy": decider.name, "threshold": decider.threshold, "setting": decider.setting}
    result |= {"speedup": seconds["full_"] / seconds[""], "predicted_speedup": predicted}
    result |= {"latency_speedup": latencies["full_"].mean() / latencies[""].mean(), "cut_layer": cuts["cut"]}
    for prefix in models:
        right = (answers[prefix] == source.labels)[source.labelled]
        result |= {
            f"{prefix}accuracy": right.mean() if len(right) else None,
            f"{prefix}throughput": len(source) / seconds[prefix],
        }
        summary: dict[str, Any] = {
            "mean": np.mean,
            "median": np.median,
            "p95": lambda values: np.quantile(values, 0.95),
        }
        result |= {f"{prefix}latency_{name}_ms": 1000 * of(latencies[prefix]) for name, of in summary.items()}
    result |= {"samples": len(source), "batch_size": model.batch_size, "device": describe(model.device)}
    result = {key: value.item() if isinstance(value, np.generic) else value for key, value in result.items()}
    if trace.path and trace.id and decider.certified in (None, planned_for(trace)):
        replace_latency(trace.path, trace.id, {key: result[key] for key in ("policy", "threshold", "setting")}, result)
    return result


def _tested(model: EarlyExitModel, source: Source) -> Source:
    trace = model.trace
    rows = pd.Index(trace.ids.astype(str)).get_indexer(source.ids)
    if (tested := (rows >= 0) & (trace.split[rows] == "test")).any():
        return replace(source, labels=trace.labels[rows], classes=trace.classes).subset(tested)
    note(f"None of the run's `test` samples is in {source.name}, so all of its samples are used.")
    try:
        return relabel(source, trace.classes)
    except LayerlensError:
        return replace(source, labels=np.full(len(source), -1))


def _timed(model: EarlyExitModel, inputs: Tensor) -> tuple[float, Prediction]:
    synchronise(model.device)
    started = perf_counter()
    prediction = model(inputs)  # It ends by copying to the CPU, which waits for the device.
    return perf_counter() - started, prediction


def _throughput(models: dict[str, EarlyExitModel], source: Source) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    first = next(inputs_of(models[""], source))
    for model in models.values():
        model.batch_size = models[""].batch_size
        model(first)  # Prepares it, and settles the batch size.
    seconds, answers = dict.fromkeys(models, 0.0), {name: np.empty(len(source), int) for name in models}
    with progress("Throughput", len(source), "samples") as advance:
        for turn, rows in enumerate(spans(len(source), min(MAX_TURN, TURN_BYTES // first[0].nbytes))):
            inputs = torch.cat(list(inputs_of(models[""], source.subset(rows))))
            for name in np.roll(list(models), turn).tolist():
                elapsed, prediction = _timed(models[name], inputs)
                if elapsed < SHORT_TURN_SECONDS:
                    # Preparing kernels for a new size of last batch, which happens once, would dominate it.
                    elapsed, prediction = _timed(models[name], inputs)
                seconds[name] += elapsed
                answers[name][rows] = prediction.prediction.numpy()
            advance(len(inputs))
    return seconds, answers


def _latency(models: dict[str, EarlyExitModel], source: Source) -> dict[str, np.ndarray]:
    samples = [sample for batch in inputs_of(models[""], source) for sample in batch.split(1)]
    seconds: dict[str, list[float]] = {name: [] for name in models}
    with progress("Latency", len(samples), "samples") as advance:
        # In turns of several samples, since one model evicts another's weights from the cache.
        for turn in spans(len(samples), 20):
            for name, model in models.items():
                seconds[name] += islice([_timed(model, x)[0] for x in [samples[0], *samples[turn]]], 1, None)
            advance(len(samples[turn]))
    return {name: np.array(values) for name, values in seconds.items()}
