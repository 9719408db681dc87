"""`bench --onnx`: an exported file beside all that a user could run instead."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerlens.engine import describe_engine
from layerlens.errors import LayerlensError
from layerlens.export.composing import whole_model
from layerlens.export.converting import convert
from layerlens.export.quantising import Quantiser
from layerlens.planning.audit import SHARE
from layerlens.runtime.benchmark import cut_at, plain_cut_for, race, samples_for, trace_of
from layerlens.runtime.model import EarlyExitModel
from layerlens.runtime.onnx_model import OnnxModel, load_onnx
from layerlens.runtime.serving import Serving


def bench(
    model: EarlyExitModel,
    file: str | Path,
    data: Any,
    *,
    batch_size: int | None = None,
    audit: float = SHARE,
    limit: int | None = None,
    label: str | None = None,
    text: str | Sequence[str] = (),
) -> dict[str, Any]:
    """Time an exported file against the whole model in torch, in ONNX Runtime and in int8, and against a plain cut.

    Parameters
    ----------
    model : from `layerlens.runtime.load`, of the run that the file was exported from.
    file : from `export`.
    batch_size : for all that runs in ONNX Runtime. By default the one that the file was planned for.
    audit : the share of samples that the file also sends to the end. Its cost counts.
    data, limit, label, text : as for `layerlens.runtime.bench`.

    Returns
    -------
    As `layerlens.runtime.bench`, about the file, with `speedup_over_int8`. The other prefixes are `torch_` for the
    run's policy in torch, `onnx_` and `int8_` for the whole model, and `cut_` for the plain cut, in int8.
    """
    trace, ours = trace_of(model), load_onnx(file, batch_size=batch_size, audit=audit)
    card, last, cut = ours.description, len(model.layers) - 1, plain_cut_for(model, trace)
    if card.trace != trace.id:
        raise LayerlensError(f"{file} was not exported from the present trace of {model.parts.run}.")
    network = convert(model.parts, sorted({last, last if cut is None else cut}))
    samples = samples_for(model, trace, data, limit, label, text)
    # The rivals promise nothing, so they may be fitted on the samples that they are timed on.
    quantiser = Quantiser(network, [feed for _, feed in ours.feeds(samples.singles)])
    quantised = quantiser(quantiser.layers)

    def rival(content: bytes) -> OnnxModel:
        return OnnxModel(content, replace(card, exits=(last,)), ours.batch_size, audit=0)

    models: dict[str, Serving] = {"": ours, "torch_": model, "full_": cut_at(model, last)}
    models |= {"onnx_": rival(whole_model(network)), "int8_": rival(whole_model(quantised))}
    if cut is not None:
        models["cut_"] = rival(whole_model(quantised, cut))
    result = race(models, trace, samples)
    return result | {
        "policy": Path(file).name,
        "precision": card.precision,
        "speedup_over_int8": result["throughput"] / result["int8_throughput"],
        "latency_speedup_over_int8": result["int8_latency_mean_ms"] / result["latency_mean_ms"],
        "cut_layer": cut,
        "device": describe_engine(),
    }
