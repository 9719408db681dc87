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

from layerlens.analysis.inputs import UNLABELLED
from layerlens.analysis.parallel import spans
from layerlens.data.classes import relabel
from layerlens.data.source import Source
from layerlens.data.splits import limited
from layerlens.devices import describe, synchronise
from layerlens.errors import LayerlensError
from layerlens.planning.policy import planned_for
from layerlens.planning.scoring import mean_cost
from layerlens.progress import note, progress
from layerlens.runtime.deciders import Certified, PlainCut
from layerlens.runtime.model import EarlyExitModel, Prediction
from layerlens.runtime.prediction import inputs_of, open_inputs
from layerlens.tables.certificate import best_plain_cut
from layerlens.trace import Trace, load
from layerlens.trace.folder.derived import locked
from layerlens.trace.folder.latency import replace_latency
from layerlens.trace.full_model import full_model_words, with_classifier

TURN_BYTES, MAX_TURN = 300 << 20, 1024
SHORT_TURN_SECONDS = 1
LATENCY_SAMPLES = 200


def bench(
    model: EarlyExitModel, data: str | Path, *, limit: int | None = None, label: str | None = None
) -> dict[str, Any]:
    """Time a policy. Decoding is left out: it is the same for the full model and the plain cut.

    Unless the policy is from another file, the result is also kept as a row of RUN/tables/latency.parquet.

    Parameters
    ----------
    model : from `layerlens.runtime.load`, of a whole run.
    data : a path. If it has the run's `test` samples, only those are used.
    limit : take a seeded this many samples.
    label : the column of a table that holds the classes, if that is not evident.

    Returns
    -------
    Speed-ups, and the accuracy, throughput and latency of the policy, the `full_` model and the plain `cut_`.
    """
    trace, decider = load(model.parts.run), model.decider
    if not isinstance(trace, Trace) or trace.id != model.description.trace:
        raise LayerlensError(f"{model.parts.run} has changed since the model was loaded. Load it again.")
    source = limited(_tested(model, trace, open_inputs(model, data, label)), limit, seed=0)
    policy, whole = decider.policy if isinstance(decider, Certified) else None, with_classifier(trace)
    full, cut = len(whole.layers) - 1, best_plain_cut(whole, policy or decider.exits(trace, "cal"))
    models = {"": model}
    for prefix, layer in (("full_", full), ("cut_", cut)):
        if layer is not None:
            models[prefix] = EarlyExitModel(model.parts, PlainCut(layer), model.device, model.batch_size)
    seconds, answers = _throughput(models, source)
    latencies = _latency(models, limited(source, LATENCY_SAMPLES, seed=0))
    costs = whole.costs_in()
    result: dict[str, Any] = {
        "policy": decider.name,
        "threshold": decider.threshold,
        "setting": decider.setting,
        "speedup": seconds["full_"] / seconds[""],
        "predicted_speedup": costs.cut_at(full) / mean_cost(costs, decider.layers, decider.exits(trace, "test")),
        "latency_speedup": float(latencies["full_"].mean() / latencies[""].mean()),
        "full_model": full_model_words(trace),
        "cut_layer": cut,
    }
    for prefix in models:
        right, milliseconds = (answers[prefix] == source.labels)[source.labelled], 1000 * latencies[prefix]
        result[f"{prefix}accuracy"] = float(right.mean()) if len(right) else None
        result[f"{prefix}throughput"] = len(source) / seconds[prefix]
        result[f"{prefix}latency_mean_ms"] = float(milliseconds.mean())
        result[f"{prefix}latency_median_ms"] = float(np.median(milliseconds))
        result[f"{prefix}latency_p95_ms"] = float(np.quantile(milliseconds, 0.95))
    result |= {"samples": len(source), "batch_size": model.batch_size, "device": describe(model.device)}
    with locked(model.parts.run):
        if policy in (None, planned_for(trace)):
            setting = {key: result[key] for key in ("policy", "threshold", "setting")}
            replace_latency(model.parts.run, model.description.trace, setting, result)
    return result


def _tested(model: EarlyExitModel, trace: Trace, source: Source) -> Source:
    """Always with the data's own labels: another file can have the same ids."""
    numbers = [str(label) for label in range(len(trace.classes))]
    namings = [names for names in model.parts.namings if len(names) == len(trace.classes)]
    try:
        source = relabel(source, trace.classes, [numbers, *namings] if set(numbers) != set(trace.classes) else [])
    except LayerlensError as error:
        note(f"Accuracy is not measured. {error}")
        source = replace(source, labels=np.full(len(source), UNLABELLED))
    rows = pd.Index(trace.ids.astype(str)).get_indexer(source.ids)
    tested = (rows >= 0) & (trace.split[rows] == "test")
    if tested.any() and np.array_equal(source.labels[tested], trace.labels[rows[tested]]):
        return source.subset(tested)
    note(f"{source.name} does not have the run's `test` samples, so all of its samples are used.")
    return source


def _timed(model: EarlyExitModel, inputs: Tensor) -> tuple[float, Prediction]:
    synchronise(model.device)
    started = perf_counter()
    prediction = model(inputs)  # It ends by copying to the CPU, which waits for the device.
    return perf_counter() - started, prediction


def _throughput(models: dict[str, EarlyExitModel], source: Source) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    first = next(inputs_of(models[""], source))
    for model in models.values():
        model(first)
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
