import pickle
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from test_extract import Reader
from test_models import Untraceable
from torch import nn

import layerlens as ll
from layerlens.analysis.policies import POLICIES
from layerlens.extract import extract
from layerlens.planning import AuditAlarm
from layerlens.planning.policy import Gate
from layerlens.planning.times import timed_at, times_file
from layerlens.training.architectures import build_network

OPTIONS = {"stability": {}, "static": {"setting": 1}, "budgeted": {"setting": 1}}


def mlp(kind=nn.Sequential):
    torch.manual_seed(0)
    return kind(*(nn.Sequential(nn.Linear(width, 16), nn.ReLU()) for width in (6, 16, 16, 16)), nn.Linear(16, 3))


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("table"), np.random.default_rng(0)
    labels = random.integers(3, size=12_000)
    frame = pd.DataFrame(random.normal(size=(12_000, 6)) + 1.5 * np.eye(6)[labels]).add_prefix("x").assign(label=labels)
    frame.to_parquet(folder / "data.parquet")
    trace = extract(mlp(), folder / "data.parquet", folder / "run", taps="0,1,2,3", classifier=False)
    rows = [int(name.rpartition("#")[2]) for name in trace.ids[trace.rows("test")]]
    return trace, frame.iloc[rows]


def assert_matches_offline(model, result, trace=None):
    plain = ll.load(model.parts.run)
    readings, exits = (trace or plain).readings("test"), model.decider.exits(plain, "test")
    same = result.layer.numpy() == exits
    # Another batch size can round a score across its threshold.
    assert same.mean() > 0.995
    at_exit = (exits[same], np.flatnonzero(same))
    np.testing.assert_array_equal(result.prediction[same], readings.prediction[at_exit])
    np.testing.assert_allclose(result.confidence[same], readings.confidence[at_exit], atol=2e-3)


@pytest.mark.parametrize("name", [name for name, kind in POLICIES.items() if kind.deployable])
def test_every_deployable_policy_runs_as_it_was_simulated(table_run, name):
    trace, frame = table_run
    model = ll.runtime.load(
        trace.path, name, model=mlp(), **OPTIONS.get(name, {"threshold": 0.5 if name == "entropy" else 0.7})
    )
    transform = POLICIES[name].transform
    result = model(torch.tensor(frame.iloc[:, :6].to_numpy()))
    assert_matches_offline(model, result, getattr(trace, transform)() if transform else None)
    assert len(result.layer.unique()) > (name != "static")


@pytest.mark.parametrize("batch_size", [1, 7, 64, 5000])
def test_every_batch_size_gives_the_same_answers_and_skips_the_rest(table_run, batch_size):
    trace, frame = table_run
    gates = (*(Gate(layer, "", 0.75, (0, 1, 0, 0, 0.3, 0, 0.2)) for layer in (0, 2)), Gate(3, ""))
    policy = replace(ll.plan(trace, accuracy=0.5), gates=gates)
    model, inputs = (
        ll.runtime.load(trace.path, policy, model=mlp(), batch_size=batch_size, audit=0),
        torch.tensor(frame.iloc[:, :6].to_numpy()),
    )
    sizes = []
    model._cascade.model.stages((inputs,))[1].body.register_forward_pre_hook(lambda _, live: sizes.append(len(live[0])))
    result = model.stream(inputs.split(50))
    assert_matches_offline(model, result)
    assert sum(sizes) == (result.layer > 0).sum() < len(inputs)
    assert set(sizes[:-1]) <= {batch_size}


def test_a_users_policy_runs_and_is_aimed_at_targets_unless_a_running_model_cannot_follow_it(table_run, request):
    trace, frame = table_run
    request.addfinalizer(lambda: [POLICIES.pop(name) for name in ("top logit", "ahead", "of product")])
    ll.policy("top logit")(lambda seen: seen.logits.max(axis=2))
    ll.policy("ahead")(lambda seen: seen.prediction == seen.prediction[-1])
    ll.policy("of product", transform="product")(lambda seen: seen.confidence)
    model = ll.runtime.load(trace.path, "top logit", threshold=1.2, model=mlp())
    result = model(torch.tensor(frame.iloc[:, :6].to_numpy()))
    assert_matches_offline(model, result)
    assert len(result.layer.unique()) > 1
    for name, reason in (("ahead", "looks ahead"), ("of product", "cannot apply")):
        with pytest.raises(ll.LayerlensError, match=reason):
            ll.runtime.load(trace.path, name, model=mlp())
    targets = ll.tables.targets(trace)
    assert "top logit" in set(targets["policy"])
    assert "looks ahead" in targets.attrs["left_out"]["ahead"]


def served(trace, kind, **options):
    """A certified policy, a plain cut, one from a file without a bound, and one that reads transformed logits."""
    policy = ll.plan(trace, agreement=0.85, cost="macs")
    arguments = {
        "certified": {"policy": policy},
        "cut": {"policy": "static", "setting": 0},
        "older": {"policy": replace(policy, disagreement_bound=None)},
        "ensemble": {"policy": "ensemble", "threshold": 0.7},
    }
    return ll.runtime.load(trace.path, model=mlp(), **arguments[kind], **options)


@pytest.mark.parametrize("kind", ["certified", "cut", "older", "ensemble"])
def test_audited_samples_keep_the_policys_answer_until_an_alarm_and_then_get_the_full_models(table_run, kind):
    trace, frame = table_run
    inputs = torch.tensor(frame.iloc[:, :6].to_numpy())
    plain, model = served(trace, kind, audit=0), served(trace, kind, audit=1, batch_size=64)
    full = ll.runtime.load(trace.path, "static", setting=3, model=mlp(), audit=0)
    expected, result = plain(inputs), model.stream(inputs.split(100))
    assert plain.audit is None
    assert (result.layer == expected.layer).float().mean() > 0.995
    differs = result.prediction != full(inputs).prediction
    assert (model.audit.audited, model.audit.disagreements, model.audit.alarms) == (len(inputs), differs.sum(), 0)
    assert 0 < differs.float().mean() < model.audit.bound < differs.float().mean() + 0.06

    model, shifted = served(trace, kind, batch_size=16), inputs[differs].repeat(3000 // differs.sum() + 1, 1)
    with pytest.warns(AuditAlarm):
        result = model(shifted)
    after = np.s_[model.audit.first_alarm :]
    assert model.audit.first_alarm < 1200
    assert set(result.layer[after].tolist()) == {3}
    np.testing.assert_array_equal(result.prediction[after], full(shifted).prediction[after])
    np.testing.assert_allclose(result.confidence[after], full(shifted).confidence[after], atol=1e-4)
    assert pickle.loads(pickle.dumps(model)).audit.fallen_back


def test_audited_samples_do_not_wait_for_a_full_batch(table_run):
    trace, frame = table_run
    model, lags = served(trace, "cut", batch_size=64, audit=0.05), []
    for _ in model.as_finished(torch.tensor(frame.iloc[:, :6].to_numpy()).split(64)):
        lags.append(ll.planning.Audit(0.5, 0.05).pick(max(model.audit.samples - 320, 0)).sum() - model.audit.audited)
    assert model.audit.audited > 30
    assert max(lags) <= 0


def test_a_policy_is_planned_and_served_at_its_batch_size(table_run, tmp_path):
    trace, _ = table_run
    single, some, many = (timed_at(trace, size).times for size in (1, 2, 10_000))
    assert many == trace.times != single
    weight = (1 / 2 - 1 / (measured := trace.provenance["batch_size"])) / (1 - 1 / measured)
    assert some.plain == pytest.approx(weight * single.plain + (1 - weight) * many.plain)
    policy = ll.plan(trace, accuracy=0.5, batch_size=1)
    assert policy == replace(ll.plan(replace(trace, times=single), accuracy=0.5), batch_size=1)
    assert ll.tables.certified(trace, policy)["planned_cost"][0] == pytest.approx(policy.expected_cost, rel=0.05)
    assert ll.runtime.load(trace.path, policy, model=mlp()).batch_size == 1
    assert ll.runtime.load(trace.path, policy, model=mlp(), batch_size=8).batch_size == 8

    shutil.copytree(trace.path, tmp_path / "older", ignore=shutil.ignore_patterns("features"))
    times_file(tmp_path / "older").unlink()
    with pytest.raises(ll.LayerlensError, match="no times for --batch-size 1"):
        ll.plan(ll.load(tmp_path / "older"), accuracy=0.5, batch_size=1)
    assert ll.plan(ll.load(tmp_path / "older"), accuracy=0.5, batch_size=1, cost="macs").batch_size == 1


def test_a_table_is_read_by_its_column_names(table_run, tmp_path):
    trace, frame = table_run
    frame.iloc[:, 5::-1].assign(extra=1.0).to_parquet(tmp_path / "new.parquet")
    predicted = ll.runtime.predict(
        ll.runtime.load(trace.path, "static", setting=3, model=mlp()), tmp_path / "new.parquet"
    )
    np.testing.assert_array_equal(predicted["prediction"], trace.readings("test").prediction[3])


MODELS = {
    "resnet": (lambda: timm.create_model("test_resnet"), {"probe": "strong", "image_size": 64}),
    "vit": (lambda: timm.create_model("test_vit", img_size=64), {"probe": "strong", "image_size": 64}),
    "rotary": (lambda: timm.create_model("eva02_tiny_patch14_224", img_size=28, depth=4), {"image_size": 28}),
    "msdnet": (lambda: build_network("msdnet-small", 3), {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_image_models_predict_what_their_traces_hold(images, tmp_path, name):
    torch.manual_seed(0)
    network, options = MODELS[name][0](), MODELS[name][1]
    trace = extract(network, images, tmp_path, **options)
    model = ll.runtime.load(tmp_path, "budgeted", setting=1, model=network, batch_size=4)
    frame = ll.runtime.predict(model, images)
    assert frame["sample_id"].tolist() == trace.ids.tolist()
    tested = frame.iloc[trace.rows("test")]
    assert_matches_offline(
        model,
        ll.runtime.Prediction(*(torch.tensor(tested[key].to_numpy()) for key in ("prediction", "confidence", "layer"))),
    )
    assert tested["layer"].nunique() > 1
    alone = model(model.preprocess([Image.open(images / frame["sample_id"][5])]))
    assert (alone.layer.item(), model.classes[alone.prediction]) == (frame["layer"][5], frame["class"][5])


def test_the_weights_own_preprocessing_is_stored_and_reused(images, tmp_path):
    network = timm.create_model("test_vit")
    torch.save(network.state_dict(), tmp_path / "vit.pt")
    trace = extract("test_vit", images, tmp_path / "run", weights=tmp_path / "vit.pt", limit=30)
    assert trace.provenance["preprocessing"]["mean"] == trace.provenance["preprocessing"]["std"] == [0.5] * 3
    network.pretrained_cfg["mean"] = (0.1, 0.2, 0.3)
    model = ll.runtime.load(trace.path, "static", setting=1, model=network)
    predicted = ll.runtime.predict(model, images).set_index("sample_id").loc[trace.ids]
    np.testing.assert_allclose(predicted["confidence"], trace.readings().confidence[1], atol=1e-4)


def test_strong_heads_read_what_pooling_loses(tmp_path):
    random = torch.Generator().manual_seed(0)
    labels, inputs = torch.arange(600) % 2, torch.randn(600, 1, 8, 8, generator=random)
    inputs[labels == 0, :, :4] += 1
    inputs[labels == 1, :, 4:] += 1
    torch.manual_seed(2)
    network = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    runs = (extract(network, [(inputs, labels)], tmp_path, taps="0,1", probe=probe) for probe in ("linear", "strong"))
    linear, strong = (ll.tables.layers(run)["accuracy"][0] for run in runs)
    assert linear < 0.65 < 0.95 < strong


@pytest.mark.parametrize("probe", ["linear", "strong"])
def test_padded_sequences_of_changing_length(tmp_path, probe):
    random, batches = torch.Generator().manual_seed(0), []
    for length in (5, 5, 9, 7, 7, 7):
        tokens, real = (
            torch.randint(1, 20, (50, length), generator=random),
            torch.randint(2, length + 1, (50, 1), generator=random),
        )
        batches.append((tokens, torch.arange(length) >= real, (tokens[:, 0] > 9).long()))
    trace = extract(Reader(), batches[:3], tmp_path, test=batches[3:], taps="words,pool", probe=probe, classifier=False)
    model = ll.runtime.load(tmp_path, "budgeted", setting=1, model=Reader(), batch_size=16)
    result = model.stream(batch[:2] for batch in batches)
    tested = 150 + trace.ids[trace.rows("test")]
    assert_matches_offline(model, ll.runtime.Prediction(*(column[tested] for column in result)))


def test_what_cannot_run_is_refused_with_the_reason(table_run, tmp_path):
    trace, _ = table_run
    extract(mlp(Untraceable), trace.path.parent / "data.parquet", tmp_path / "whole", taps="0,1", limit=200)
    retrained = mlp()
    retrained[0][0].bias.data += 1
    shutil.copytree(trace.path, tmp_path / "stale")
    ll.plan(trace, accuracy=0.5).save(tmp_path / "stale")
    extract(
        mlp(), trace.path.parent / "data.parquet", tmp_path / "stale", taps="0,1,2,3", probe="paper", classifier=False
    )
    cases = [
        (tmp_path / "whole", {"model": mlp(Untraceable)}, "cannot be cut.*data-dependent"),
        (tmp_path / "stale", {"model": mlp()}, "other heads"),
        (trace.path, {"policy": "stability"}, "model="),
        (trace.path, {"policy": "stability", "model": retrained}, "not the weights"),
        (trace.path, {"policy": "oracle"}, "deployable"),
        (trace.path, {"policy": "pcee"}, "takes a --threshold"),
        (trace.scaled().save(tmp_path / "scaled").path, {}, "no classifier's heads"),
    ]
    for run, options, message in cases:
        with pytest.raises(ll.LayerlensError, match=message):
            ll.runtime.load(run, **options)
