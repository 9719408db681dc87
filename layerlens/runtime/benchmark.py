"""`bench`: the clock time of a policy, the full model and the best plain cut, taking turns on the same inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import UNLABELLED, find_labels, label_lookup
from layerlens.analysis.parallel import spans
from layerlens.data.classes import relabel
from layerlens.data.loaders import Batch, Loader, as_batch, as_source
from layerlens.data.source import Source
from layerlens.data.splits import limited
from layerlens.devices import describe, synchronise
from layerlens.errors import LayerlensError
from layerlens.planning.policy import planned_for
from layerlens.planning.scoring import mean_cost
from layerlens.planning.times import timed_at
from layerlens.progress import note, progress
from layerlens.runtime.deciders import Certified, PlainCut
from layerlens.runtime.inputs import as_given, batches_of, open_inputs
from layerlens.runtime.model import EarlyExitModel
from layerlens.runtime.onnx_model import OnnxModel
from layerlens.runtime.serving import Prediction, Serving
from layerlens.tables.certificate import best_plain_cut
from layerlens.trace import Trace, load
from layerlens.trace.folder.derived import locked
from layerlens.trace.folder.latency import replace_latency
from layerlens.trace.full_model import full_model_words, with_classifier

TURN_BYTES, MAX_TURN = 300 << 20, 2048
SHORT_TURN_SECONDS = 5
LATENCY_SAMPLES, SETTLING_SECONDS = 200, 0.02


class Samples(NamedTuple):
    """`batches` is gone through once. `singles` are batches of one, for the latency."""

    labels: np.ndarray
    batches: Iterable[Batch]
    singles: list[Any]


def bench(
    model: EarlyExitModel,
    data: Any,
    *,
    limit: int | None = None,
    label: str | None = None,
    text: str | Sequence[str] = (),
) -> dict[str, Any]:
    """Time a policy. Decoding is left out: it is the same for the full model and the plain cut.

    Unless the policy is from another file, the result is also kept as a row of RUN/tables/latency.parquet.

    Parameters
    ----------
    model : from `layerlens.runtime.load`, of a whole run.
    data : a path or a loader. If a path has the run's `test` samples, only those are used.
    limit : take a seeded this many samples, or the first batches of a loader.
    label : the column of a table that holds the classes, if that is not evident.
    text : the column or two that hold the text, if they are not the run's.

    Returns
    -------
    Speed-ups, and the accuracy, agreement and speed of the policy, the `full_` model and the plain `cut_`.
    """
    trace, decider = trace_of(model), model.decider
    whole, cut = with_classifier(trace), plain_cut_for(model, trace)
    models: dict[str, Serving] = {"": model, "full_": cut_at(model, len(whole.layers) - 1)}
    if cut is not None:
        models["cut_"] = cut_at(model, cut)
    costs, exits = with_classifier(timed_at(trace, model.batch_size) or trace).costs_in(), decider.exits(trace, "test")
    predicted = costs.cut_at(len(whole.layers) - 1) / mean_cost(costs, decider.layers, exits, trace.lengths_in("test"))
    setting = {"policy": decider.name, "threshold": decider.threshold, "setting": decider.setting}
    result = setting | race(models, trace, samples_for(model, trace, data, limit, label, text))
    result |= {"predicted_speedup": predicted, "cut_layer": cut, "device": describe(model.device)}
    with locked(model.parts.run):
        if not isinstance(decider, Certified) or decider.policy == planned_for(trace):
            replace_latency(model.parts.run, model.description.trace, setting, result)
    return result


def trace_of(model: EarlyExitModel) -> Trace:
    trace = load(model.parts.run)
    if not isinstance(trace, Trace) or trace.id != model.description.trace:
        raise LayerlensError(f"{model.parts.run} has changed since the model was loaded. Load it again.")
    return trace


def plain_cut_for(model: EarlyExitModel, trace: Trace) -> int | None:
    """None if only the full model will do."""
    decider = model.decider
    rival = decider.policy if isinstance(decider, Certified) else decider.exits(trace, "cal")
    layer = best_plain_cut(with_classifier(trace), rival)
    return None if layer == len(model.layers) - 1 else layer


def cut_at(model: EarlyExitModel, layer: int) -> EarlyExitModel:
    return EarlyExitModel(model.parts, PlainCut(layer), model.device, model.batch_size)


def race(models: Mapping[str, Serving], trace: Trace, samples: Samples) -> dict[str, Any]:
    """Each model's figures, under its name as a prefix. Ours has no name, and `full_` is the reference."""
    seconds, answers = _throughput(models, samples, samples_vary=trace.lengths is not None)
    latencies = _latency(models, samples.singles)
    result: dict[str, Any] = {
        "speedup": seconds["full_"] / seconds[""],
        "latency_speedup": float(latencies["full_"].mean() / latencies[""].mean()),
        "full_model": full_model_words(trace),
    }
    for prefix in models:
        right, milliseconds = (answers[prefix] == samples.labels)[samples.labels >= 0], 1000 * latencies[prefix]
        result[f"{prefix}accuracy"] = float(right.mean()) if len(right) else None
        result[f"{prefix}agreement"] = float((answers[prefix] == answers["full_"]).mean())
        result[f"{prefix}throughput"] = len(samples.labels) / seconds[prefix]
        result[f"{prefix}latency_mean_ms"] = float(milliseconds.mean())
        result[f"{prefix}latency_median_ms"] = float(np.median(milliseconds))
        result[f"{prefix}latency_p95_ms"] = float(np.quantile(milliseconds, 0.95))
    audit = models[""].audit
    result |= {"audit": audit.share if audit else 0.0, "audit_alarms": audit.alarms if audit else 0}
    return result | {"samples": len(samples.labels), "batch_size": models[""].batch_size}


def samples_for(
    model: EarlyExitModel, trace: Trace, data: Any, limit: int | None, label: str | None, text: str | Sequence[str]
) -> Samples:
    if isinstance(data, str | Path):
        return _from_path(model, trace, open_inputs(model, data, label, text), limit)
    return _from_loader(trace, data, limit)


def _from_path(model: EarlyExitModel, trace: Trace, source: Source, limit: int | None) -> Samples:
    source = limited(_tested(model, trace, source), limit, seed=0)
    return Samples(
        source.labels, batches_of(model, source), _singles(batches_of(model, limited(source, LATENCY_SAMPLES, seed=0)))
    )


def _from_loader(trace: Trace, data: Any, limit: int | None) -> Samples:
    loader, batches, count = Loader.of(data), [], 0
    for batch in map(as_batch, loader.batches):
        batches.append(batch)
        count += len(batch.answers)
        if limit and count >= limit:
            break
    if not count:
        raise LayerlensError("The data loader gives no batches.")
    answers, rows = np.concatenate([batch.answers for batch in batches]), np.arange(count)
    source = as_source("the data loader", rows, answers, rows, loader.classes, regression=False)
    is_named = loader.classes and None not in find_labels(loader.classes, label_lookup(trace.classes))
    return Samples((relabel(source, trace.classes) if is_named else source).labels, batches, _singles(batches))


def _singles(batches: Iterable[Batch]) -> list[Any]:
    rows = (as_given(batch, np.s_[row : row + 1]) for batch in batches for row in range(len(batch.answers)))
    return list(islice(rows, LATENCY_SAMPLES))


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


def _ready(model: Serving, batches: Sequence[Any]) -> Callable[[], Prediction]:
    """A server hands an ONNX file its arrays directly, so those are made beforehand."""
    if isinstance(model, OnnxModel):
        return partial(model.run, list(model.feeds(batches)))
    return partial(model.stream, batches)


def _timed(model: Serving, call: Callable[[], Prediction]) -> tuple[float, Prediction]:
    synchronise(model.device)
    started = perf_counter()
    prediction = call()  # It ends by copying to the CPU, which waits for the device.
    return perf_counter() - started, prediction


def _turns(batches: Iterable[Batch]) -> Iterator[list[Any]]:
    """As many batches as are worth holding in memory together."""
    turn, count, size = [], 0, 0
    for batch in batches:
        turn.append(as_given(batch))
        count, size = count + len(batch.answers), size + sum(tensor.nbytes for tensor in batch.inputs)
        if count >= MAX_TURN or size >= TURN_BYTES:
            yield turn
            turn, count, size = [], 0, 0
    if turn:
        yield turn


def _throughput(
    models: Mapping[str, Serving], samples: Samples, samples_vary: bool
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    seconds = dict.fromkeys(models, 0.0)
    answers: dict[str, list[np.ndarray]] = {name: [] for name in models}
    with progress("Throughput", len(samples.labels), "samples") as advance:
        for number, turn in enumerate(_turns(samples.batches)):
            for name in np.roll(list(models), number).tolist():
                # Kernels are prepared once for each shape, and texts come in many.
                is_new = number == 0 and samples_vary
                if number == 0 and not is_new:
                    models[name].stream(turn[:1])
                call = _ready(models[name], turn)
                elapsed, prediction = _timed(models[name], call)
                if is_new or elapsed < SHORT_TURN_SECONDS:
                    # In a short turn, preparing for a new size of last batch would dominate.
                    elapsed, prediction = _timed(models[name], call)
                seconds[name] += elapsed
                answers[name].append(prediction.prediction.numpy())
            advance(len(prediction.prediction))
    return seconds, {name: np.concatenate(parts) for name, parts in answers.items()}


def _latency(models: Mapping[str, Serving], singles: Sequence[Any]) -> dict[str, np.ndarray]:
    seconds: dict[str, list[float]] = {name: [] for name in models}
    with progress("Latency", len(singles), "samples") as advance:
        # In turns of several samples, since one model evicts another's weights from the cache.
        for turn in spans(len(singles), 20):
            for name, model in models.items():
                warm_up, *calls = (_ready(model, [single]) for single in (singles[0], *singles[turn]))
                # The threads of the model before go on spinning for a while.
                sleep(SETTLING_SECONDS)
                warm_up()
                seconds[name] += [_timed(model, call)[0] for call in calls]
            advance(len(singles[turn]))
    return {name: np.array(values) for name, values in seconds.items()}
