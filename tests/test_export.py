import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from samples import synthetic_logits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import layerlens as ll
from layerlens.cli import app
from layerlens.engine import open_session
from layerlens.extract import extract
from layerlens.planning import AuditAlarm
from layerlens.planning.policy import Gate

onnx = pytest.importorskip("onnx")

from layerlens.export import bench, choosing, export, steps  # noqa: E402
from layerlens.export.composing import compose  # noqa: E402
from layerlens.export.graphs import BATCH, Builder, Network  # noqa: E402
from layerlens.export.quantising import Quantiser  # noqa: E402
from layerlens.export.verdict import describe_export  # noqa: E402
from layerlens.report.speed import describe_bench  # noqa: E402

FIXTURE = Path(__file__).parent / "fixtures" / "onnx" / "v1.onnx"


@pytest.fixture(scope="module", autouse=True)
def steady_times():
    """Times that follow the MACs, so that no test depends on the clock. One test takes the real ones."""
    with pytest.MonkeyPatch.context() as patch:
        real = steps.Form.assumed.func

        def assumed(form):
            costs, factor = form._exact.costs, 1 - 0.7 * form.int8_share
            scaled = {name: tuple(factor * np.array(getattr(costs, name))) for name in ("stages", "heads")}
            return replace(form._exact, times=replace(costs, **scaled, plain=factor * costs.plain, unit="seconds"))

        patch.setattr(steps.Form.assumed, "func", assumed)
        patch.setattr("layerlens.export.timing.SECONDS", 0)
        yield real


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        widen = nn.Conv2d(16, 384, 3, padding=1)
        self.inner = nn.Sequential(widen, nn.BatchNorm2d(384), nn.ReLU(), nn.Conv2d(384, 16, 1))

    def forward(self, maps):
        return (maps + self.inner(maps)).relu()


def pictures(count, seed):
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=random)
    signal = torch.eye(3)[labels, :, None, None] * 0.8 * torch.rand(count, 1, 1, 1, generator=random)
    return torch.randn(count, 3, 8, 8, generator=random) + signal, labels


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A trained network, its run with a policy, and what `export` needs for it."""
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    network = nn.Sequential(stem, Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    train, test = (DataLoader(TensorDataset(*pictures(count, count)), 100) for count in (1200, 3200))
    optimizer = torch.optim.Adam(network.parameters(), 0.003)
    for images, labels in [*train] * 3:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    run = tmp_path_factory.mktemp("small") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layerlens.heads.strong_probe.MIN_STEPS", 1)
        trace = extract(network.eval(), train, run, test=test, taps="0,1,pool", probe="strong", fit_to="labels")
    ll.plan(trace, agreement=0.93, cost="macs").save(run)
    return trace, {"data": train, "test": test, "model": network}, test.dataset.tensors[0].numpy()[trace.ids]


def exported(small, path, **options):
    return export(small[0].path, output=path, **small[1], **options)


@pytest.fixture(scope="module")
def in_int8(small, tmp_path_factory):
    return exported(small, tmp_path_factory.mktemp("int8") / "model.onnx", int8=True)


def run_file(path, images, batch_size, **more):
    session = open_session(str(path))
    name, starts = session.get_inputs()[0].name, range(0, len(images), batch_size)
    parts = [session.run(None, {name: images[start : start + batch_size], **more}) for start in starts]
    return list(map(np.concatenate, zip(*parts, strict=True)))


def graphs_in(graph):
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from graphs_in(attribute.g)


def test_the_float_file_gives_the_runs_exits_at_any_batch_size(small, tmp_path):
    trace, _, images = small
    result, exits = exported(small, tmp_path / "model.onnx"), ll.Policy.load(trace.path).exits(trace)
    assert (result.card.precision, len(set(exits)) > 1) == ("float32", True)
    exits = exits[:700]
    for batch_size in (1, 7, 64):
        prediction, confidence, layer, *_ = run_file(result.path, images[:700], batch_size)
        same = np.flatnonzero(layer == exits)
        assert len(same) > 0.995 * len(exits)
        assert (prediction[same] == trace.readings().prediction[exits[same], same]).mean() > 0.999
        np.testing.assert_allclose(confidence[same], trace.readings().confidence[exits[same], same], atol=5e-3)


def test_the_int8_file_keeps_its_promise_whatever_the_batch(small, in_int8):
    trace, _, images = small
    assert (in_int8.card.precision, in_int8.int8_share, len(in_int8.card.exits) > 1) == ("int8", 1, True)
    tested = trace.rows("test")
    alone, *together = (run_file(in_int8.path, images[tested], batch_size) for batch_size in (1, 7, 64))
    assert (alone[0] == trace.readings("test").prediction[-1]).mean() >= 0.93
    for other in together:
        np.testing.assert_array_equal(other[0], alone[0])
        np.testing.assert_array_equal(other[2], alone[2])


def test_the_file_is_standard_cannot_saturate_and_holds_no_paths(small, in_int8):
    model = onnx.load(in_int8.path)
    onnx.checker.check_model(model)
    assert {node.domain for graph in graphs_in(model.graph) for node in graph.node} == {""}
    tensors = [onnx.numpy_helper.to_array(each) for graph in graphs_in(model.graph) for each in graph.initializer]
    largest = max(np.abs(each.astype(int)).max() for each in tensors if each.dtype == np.int8)
    assert 0 < 2 * 255 * largest < 2**15
    stored = json.loads(model.metadata_props[0].value)
    assert (stored["version"], stored["classes"], "93%" in stored["promise"]) == (1, ["0", "1", "2"], True)
    assert not any(str(path).encode() in in_int8.path.read_bytes() for path in (small[0].path, Path(__file__).parent))


def test_it_runs_with_only_onnxruntime_and_numpy(in_int8):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'layerlens', 'onnx'])); import numpy, onnxruntime;"
        "session = onnxruntime.InferenceSession(sys.argv[1]); (given,) = session.get_inputs();"
        "print(session.run(['layer'], {given.name: numpy.ones((5, 3, 8, 8), 'float32')})[0].shape)"
    )
    command, quiet = [sys.executable, "-c", program, in_int8.path], os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    assert subprocess.run(command, env=quiet, capture_output=True, text=True, check=True).stdout == "(5,)\n"


def test_audited_rows_keep_their_answer_and_get_the_full_models_too(small, in_int8):
    images, chosen = small[2][:64], np.arange(64) % 3 == 0
    plain, some, every = (
        run_file(in_int8.path, images, 64, **feed) for feed in ({}, {"audit": chosen}, {"audit": np.ones(1, bool)})
    )
    np.testing.assert_array_equal(some[:3], plain[:3])
    reached_end = chosen | (plain[2] == len(in_int8.card.layers) - 1)
    np.testing.assert_array_equal(some[3], np.where(reached_end, every[3], -1))
    assert (every[3] == small[0].readings().prediction[-1, :64]).mean() > 0.9


def given_logits(layers, classes):
    """A network whose input holds its exits' logits."""
    add = Builder("given.")
    logits = {layer: add("Gather", "logits", layer, axis=1) for layer in range(layers)}
    shapes = {"logits": (BATCH, layers, classes)} | dict.fromkeys(logits.values(), (BATCH, classes))
    types = dict.fromkeys(shapes, onnx.TensorProto.FLOAT)
    inputs = [onnx.helper.make_tensor_value_info("logits", types["logits"], shapes["logits"])]
    return Network(inputs, add.nodes, add.constants, logits, types, shapes)


@pytest.mark.parametrize(
    "thresholds",
    [(0.8, 0.7, 0.6, 0.5), (np.inf, 0.7, np.inf, 0.5), (1e-9,) * 4, (np.inf,) * 4, (0.8,), (), (0.97,) * 23],
    ids=["usual", "only read", "all leave", "none leave", "ends early", "plain cut", "deepest"],
)
@pytest.mark.parametrize("weighted", [True, False])
def test_gates_in_onnx_decide_as_they_do_in_numpy(thresholds, weighted):
    layers, random = max(5, len(thresholds) + 1), np.random.default_rng(0)
    logits, labels = synthetic_logits(layers)
    logits[:, :50, 3] = -np.inf
    trace = ll.Trace.from_logits(logits, np.where(labels == 3, 0, labels))
    weights = random.uniform(-0.3, 1, (layers, 7)) if weighted else np.eye(7)[[1] * layers]
    gates = [Gate(at, "", level, tuple(weights[at])) for at, level in enumerate(thresholds)]
    policy = replace(ll.plan(trace, budget=1), gates=(*gates, Gate(len(gates), "")))
    session = open_session(compose(given_logits(layers, 7), policy.gates).SerializeToString())
    prediction, confidence, layer, *_ = session.run(None, {"logits": logits.swapaxes(0, 1).copy()})
    taken = policy.exits(trace), np.arange(len(trace))
    np.testing.assert_array_equal(layer, taken[0])
    np.testing.assert_array_equal(prediction, trace.readings().prediction[taken])
    np.testing.assert_allclose(confidence, trace.readings().confidence[taken], atol=1e-5)


@pytest.fixture(scope="module")
def network(small):
    parts = ll.runtime.load(small[0].path, model=small[1]["model"]).parts
    return steps.convert(parts, range(3))


@pytest.fixture
def converted(network, monkeypatch):
    monkeypatch.setattr(steps, "convert", lambda *_: network)


def test_balancing_changes_no_answer_and_int8_changes_little(small, network):
    feeds = [{"input": part} for part in np.split(small[2][:128], 16)]
    quantiser = Quantiser(network, feeds)
    exact, balanced, rounded = (
        np.array(open_session(each.serialised()).run(None, {"input": small[2][128:]}))
        for each in (network, quantiser([]), quantiser(quantiser.layers))
    )
    np.testing.assert_allclose(balanced, exact, atol=1e-3)
    assert 0 < (rounded - exact).std() < 0.05 * exact.std()


def test_every_stage_and_exit_is_timed(small, network, steady_times):
    trace = steps.calibration_trace(small[0], [0, 1, 2])
    times = steady_times(steps.Form(network, trace, None, {"input": small[2][:4]})).times
    assert min(*times.stages, *times.heads[:-1]) > 0
    assert times.cut_at(2) == pytest.approx(1)


def spoiling(monkeypatch, is_spoilt):
    """Makes int8 ruin the layers that `is_spoilt` picks by their place."""

    class Spoiling(Quantiser):
        def __call__(self, layers):
            spoilt = [name for at, name in enumerate(self.layers) if is_spoilt(at) and name in layers]
            sources = [self.network.makers[name].input[0] for name in spoilt]
            kept = self.ranges
            self.ranges = kept | {name: kept[name].divided(np.float32(1 / 300)) for name in sources}
            try:
                return super().__call__(layers)
            finally:
                self.ranges = kept

    monkeypatch.setattr(choosing, "Quantiser", Spoiling)


@pytest.mark.usefixtures("converted")
def test_a_layer_that_int8_ruins_stays_in_float(small, tmp_path, monkeypatch):
    spoiling(monkeypatch, lambda place: place == 0)
    result = exported(small, tmp_path / "model.onnx", int8=True)
    assert 0.5 < result.int8_share < 1
    assert "stay in float" in describe_export(result)
    prediction = run_file(result.path, small[2], 64)[0]
    assert (prediction == small[0].readings().prediction[-1]).mean() >= 0.93


@pytest.mark.usefixtures("converted")
def test_where_int8_cannot_meet_the_goal_the_file_is_in_float_and_says_so(small, tmp_path, monkeypatch):
    spoiling(monkeypatch, lambda _: True)
    result = exported(small, tmp_path / "model.onnx", int8=True)
    assert result.card.precision == "float32"
    assert "int8 could not meet the goal" in describe_export(result)
    assert "Exits add nothing" in describe_export(replace(result, speedup=1.01))


@pytest.mark.usefixtures("converted")
def test_what_would_give_a_wrong_file_is_refused_and_writes_nothing(small, tmp_path, monkeypatch):
    trace, given, _ = small
    path, others = tmp_path / "model.onnx", DataLoader(TensorDataset(*pictures(3200, 5)), 100)
    with pytest.raises(ll.LayerlensError, match="not the data that the run was made from"):
        export(trace.path, output=path, **given | {"test": others})
    with pytest.raises(ll.LayerlensError, match=r"lacks .* of the run's `cal` samples"):
        export(trace.path, output=path, **given | {"test": [pictures(100, 5)]})
    with pytest.raises(ll.LayerlensError, match=r"name it .*model\.onnx"):
        exported(small, tmp_path / "model.bin")
    monkeypatch.setattr("layerlens.export.gates._log_odds", lambda threshold: -np.inf)
    with pytest.raises(ll.LayerlensError, match="departs from its plan"):
        exported(small, path)
    assert not list(tmp_path.iterdir())
    path.write_text("mine")
    with pytest.raises(ll.LayerlensError, match="--overwrite"):
        exported(small, path)


def test_a_shift_raises_the_alarm_and_the_full_model_takes_over(small, in_int8):
    model, images = ll.runtime.load_onnx(in_int8.path), torch.from_numpy(small[2])
    model.stream(images.split(100))
    assert (model.audit.alarms, 0.01 < model.audit.audited / len(images) < 0.04) == (0, True)
    candidates = torch.randn(20_000, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 2
    early, *_, full, _ = run_file(in_int8.path, candidates.numpy(), 500, audit=np.ones(1, bool))
    misleading = np.resize(np.flatnonzero(early != full), 1500)
    with pytest.warns(AuditAlarm):
        result = model(candidates[misleading])
    np.testing.assert_array_equal(result.prediction[-300:], full[misleading][-300:])
    assert set(result.layer[-300:].tolist()) == {2}


def test_bench_shows_every_alternative(small, in_int8):
    trace, given, _ = small
    result = bench(ll.runtime.load(trace.path, model=given["model"]), in_int8.path, given["test"], limit=100)
    assert result["speedup_over_int8"] == result["throughput"] / result["int8_throughput"]
    assert (result["onnx_agreement"], result["int8_agreement"] > 0.9, result["audit"]) == (1, True, 0.02)
    shown = describe_bench(result)
    assert all(name in shown for name in (", torch", "ONNX Runtime, int8", "model.onnx, int8"))
    assert ("plain cut" in shown) == (result["cut_layer"] is not None)


def test_a_damaged_foreign_or_newer_file_is_refused(in_int8, tmp_path):
    content, path = bytearray(in_int8.path.read_bytes()), tmp_path / "model.onnx"
    foreign = onnx.load(in_int8.path)
    del foreign.metadata_props[:]
    newer = bytes(content).replace(b'"version": 1', b'"version": 9')
    content[len(content) // 2] ^= 1
    cases = [(content, "damaged"), (content[:999], "damaged"), (foreign.SerializeToString(), "not written by")]
    for changed, message in [*cases, (newer, "Upgrade layerlens")]:
        path.write_bytes(changed)
        with pytest.raises(ll.LayerlensError, match=message):
            ll.runtime.load_onnx(path)


def test_without_the_extra_the_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ll.LayerlensError, match=r"pip install '.\[onnx\]'"):
        ll.runtime.load_onnx(FIXTURE)


def test_a_version_1_file_keeps_its_answers():
    expected = json.loads(FIXTURE.with_suffix(".json").read_text())
    model = ll.runtime.load_onnx(FIXTURE)
    result = model(torch.tensor(expected["inputs"]) / 8)
    assert (result.prediction.tolist(), result.layer.tolist()) == (expected["prediction"], expected["layer"])
    assert (model.classes, model.description.goal.kind) == (("0", "1", "2"), "agreement")


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def assert_every_exit_converts(run, inputs, **options):
    """The whole network against the trace, and then cut, with samples leaving at every exit."""
    trace, model = ll.load(run), ll.runtime.load(run, "static", setting=0, audit=0, **options)
    network = steps._divisible(steps.convert(model.parts, range(len(trace.layers))))
    feed = {name: np.ascontiguousarray(inputs[name]) for name in network.input_names}
    np.testing.assert_allclose(open_session(network.serialised()).run(None, feed), trace.logits(), atol=0.05, rtol=0.02)
    confidence, last = trace.readings().confidence, len(trace.layers) - 1
    gates = [Gate(at, "", np.quantile(confidence[at], 0.8), (0, 1, 0, 0, 0, 0, 0)) for at in range(last)]
    quantiser = Quantiser(network, [feed])
    for form in (network, quantiser(quantiser.layers)):
        expected = np.array(open_session(form.serialised()).run(None, feed))
        model = compose(form, [*gates, Gate(last, "")]).SerializeToString()
        prediction, _, layer, *_ = open_session(model).run(None, feed)
        assert len(set(layer)) > 1
        assert (prediction == expected.argmax(axis=2)[layer, np.arange(len(layer))]).mean() > 0.98


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_text_models_convert_at_any_length(family, tmp_path, monkeypatch):
    from tiny_transformers import reviews, save

    monkeypatch.setattr("layerlens.heads.token_probe.MIN_STEPS", 1)
    _, tokenizer = save(tmp_path / "model", family)
    (texts := reviews(200)["text"]).to_csv(tmp_path / "reviews.csv", index=False)
    trace = extract(tmp_path / "model", tmp_path / "reviews.csv", tmp_path / "run", probe="strong")
    traced = texts[[int(name.rpartition("#")[2]) for name in trace.ids]].tolist()
    padded = tokenizer(traced, padding="max_length", max_length=33, padding_side="right", return_tensors="np")
    assert_every_exit_converts(trace.path, padded)


def test_the_commands_take_sentences_from_a_run_to_predictions(tmp_path):
    from tiny_transformers import reviews, save

    save(tmp_path / "model", "distilbert")
    data, run, file = tmp_path / "reviews.csv", tmp_path / "run", tmp_path / "model.onnx"
    reviews(400)[["text"]].to_csv(data, index=False)
    ll.plan(extract(tmp_path / "model", data, run), agreement=0.6, cost="macs").save(run)
    assert "That promise is about this file" in command("export", run, data, "-o", file)
    for source, name in ((file, "file.parquet"), (run, "run.parquet")):
        assert "Audit" in command("predict", source, data, "-o", tmp_path / name)
    ours, torchs = (pd.read_parquet(tmp_path / name) for name in ("file.parquet", "run.parquet"))
    assert (ours.drop(columns="confidence") == torchs.drop(columns="confidence")).all(axis=1).mean() > 0.99
    with pytest.raises(ll.LayerlensError, match="Drop --policy"):
        command("predict", file, data, "-o", tmp_path / "other.parquet", "--policy", "pcee")


@pytest.mark.parametrize("name", ["vit", "msdnet"])
def test_image_models_convert(name, tmp_path):
    import timm

    from layerlens.training.architectures import build_network

    torch.manual_seed(0)
    small_vit = {"img_size": 32, "patch_size": 8, "depth": 2, "embed_dim": 32, "num_heads": 2}
    network = timm.create_model("vit_tiny_patch16_224", **small_vit) if name == "vit" else None
    network = network or build_network("msdnet-small", 3, 32)
    images, labels = pictures(120, 0)
    images = nn.functional.interpolate(images, 32)
    trace = extract(network, TensorDataset(images, labels), tmp_path / "run")
    assert_every_exit_converts(trace.path, dict.fromkeys(("x", "image"), images[trace.ids]), model=network)
