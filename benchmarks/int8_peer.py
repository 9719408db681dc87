"""An exported file against the whole model, quantised with ONNX Runtime's own tools and at its best batch size.

python benchmarks/int8_peer.py RUN DATA FILE.onnx [SAMPLES]

The promise is checked on the whole `test` split. Speed is measured on SAMPLES of it, with the audit on.
"""

import logging
import os
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from time import perf_counter

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model

import layerlens as ll
from layerlens.export.composing import whole_model
from layerlens.export.converting import convert
from layerlens.export.quantising import Quantiser
from layerlens.runtime.benchmark import samples_for, trace_of
from layerlens.runtime.inputs import as_given
from layerlens.runtime.onnx_model import OnnxModel

ROUNDS, SINGLES = 3, 700
UNAUDITED = "ours, with no audit"


class Whole(torch.nn.Module):
    """For a frozen model it ends in the last probe, as the run's full model does."""

    def __init__(self, parts):
        super().__init__()
        self.entry, self.site, self.head = parts.entry, parts.description.sites[-1], parts.heads[-1]

    def forward(self, *inputs):
        return self.head(self.site.layout.pool(self.entry.tapped([self.site.tap], inputs)[0]))


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def peers(parts, feeds, folder):
    """Sessions, by name."""
    names, plain = parts.description.signature.names, str(folder / "plain.onnx")
    free = {name: {0: "batch"} | ({1: "tokens"} if x.ndim == 2 else {}) for name, x in feeds[0].items()}
    torch.onnx.export(Whole(parts).eval(), parts.example, plain, input_names=names, dynamic_axes=free, dynamo=False)
    files = {}
    if parts.description.tokenizing:
        fused = optimize_model(plain, "bert", opt_level=1)
        fused.save_model_to_file(folder / "fused.onnx")
        print("Fused:", {name: count for name, count in fused.get_fused_operator_statistics().items() if count})
        for name, source in (("dynamic", plain), ("fused, dynamic", folder / "fused.onnx")):
            files[name] = folder / f"{len(files)}.onnx"
            quantization.quantize_dynamic(source, files[name], extra_options={"DefaultTensorType": 1})
    else:
        files["static"] = folder / "static.onnx"
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(plain, files["static"], Reader(feeds), per_channel=True, activation_type=unsigned)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    return {name: onnxruntime.InferenceSession(path, options) for name, path in files.items()}


def rates(contestants, count):
    """Samples a second, in the median of a few rounds that they take in turn."""
    seconds = {name: [] for name in contestants}
    for _ in range(ROUNDS):
        for name, call in contestants.items():
            started = perf_counter()
            call()
            seconds[name].append(perf_counter() - started)
    return {name: count / np.median(values) for name, values in seconds.items()}


def main(run, data, file, count="256"):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", DeprecationWarning)
    model, ours = ll.runtime.load(run, audit=0), ll.runtime.load_onnx(file)
    trace, card = trace_of(model), ours.description
    tested = samples_for(model, trace, data, None, None, ())
    found = ours.stream(map(as_given, tested.batches))
    full = trace.readings("test").prediction[-1]
    print(card.promise, f"On {len(full):,} test samples: agreement {(found.prediction.numpy() == full).mean():.2%}")
    if (tested.labels >= 0).all():
        accuracies = (found.prediction.numpy() == tested.labels).mean(), (full == tested.labels).mean()
        print("Accuracy {:.2%}, against {:.2%} for the float model.".format(*accuracies))
    print(ours.audit)

    batches = list(map(as_given, samples_for(model, trace, data, int(count), None, ()).batches))

    def fed(batch_size):
        ours.batch_size = batch_size
        return list(ours.feeds(batches))

    calibration = [feed for _, feed in fed(8)[:4]]
    with tempfile.TemporaryDirectory() as folder:
        sessions = peers(model.parts, calibration, Path(folder))
    quantiser = Quantiser(convert(model.parts, [len(card.layers) - 1]), calibration)
    whole = OnnxModel(whole_model(quantiser(quantiser.layers)), replace(card, exits=card.exits[-1:]), audit=0)

    unaudited = ll.runtime.load_onnx(file, audit=0)
    for title, sizes in (("In batches", sorted({8, card.batch_size})), ("One at a time", [1])):
        contestants = {}
        for size in sizes:
            feeds = fed(size) if size > 1 else fed(1)[:SINGLES]
            for name, session in sessions.items():
                contestants[name, size] = lambda s=session, f=feeds: [s.run(None, feed) for _, feed in f]
            contestants["ours, whole", size] = lambda f=feeds: whole.run(f)
            if size in (1, card.batch_size):
                contestants["ours", size] = lambda f=feeds: ours.run(f)
                contestants[UNAUDITED, size] = lambda f=feeds: unaudited.run(f)
        measured = rates(contestants, sum(len(rows) for rows, _ in feeds))
        best = max(rate for (name, _), rate in measured.items() if name not in ("ours", UNAUDITED))
        speedup = next(rate for (name, _), rate in measured.items() if name == "ours") / best
        print(f"{title}: {speedup:.2f} times the fastest whole model in int8")
        print(*(f"  {name}, batch {size}: {rate:,.0f}/s" for (name, size), rate in measured.items()), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
