import shutil

import numpy as np
import pytest
import timm
import torch
from samples import write_images
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerlens as ll
from layerlens.extract import extract
from layerlens.extract.extractor import Extractor


def convnet(activation=nn.ReLU):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(width, 8, 3, 2), nn.BatchNorm2d(8), activation()) for width in (3, 8)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


@pytest.fixture
def passes(monkeypatch):
    """The sizes of the batches that go through the model."""
    sizes, call = [], Extractor.__call__

    def counting(self, inputs, *kinds):
        sizes.append(len(inputs[0]))
        return call(self, inputs, *kinds)

    monkeypatch.setattr(Extractor, "__call__", counting)
    return sizes


def test_from_a_folder_to_a_trace(images, tmp_path, passes):
    trace = extract(convnet(), images, tmp_path)
    assert (trace.layers, trace.classes, sum(passes)) == (("0", "pool"), ("cat", "dog", "eel"), 150)
    assert (len(trace.rows("cal")), len(trace.rows("test")), trace.baseline) == (30, 30, None)
    assert ll.tables.layers(trace)["accuracy"].min() > 0.8
    assert (trace.costs.stages, trace.costs.heads) == ((15 * 15 * 27 * 8, 7 * 7 * 72 * 8), (24, 24))
    assert min(trace.times.stages + trace.times.heads) > 0
    assert set(trace.thumbnails()) == set(trace.ids)
    assert "laplace" in set(ll.tables.policies(trace)["policy"])


def test_changing_the_probe_reuses_the_features_and_loses_nothing(images, tmp_path, passes):
    linear = extract(convnet(), images, tmp_path).logits()
    paper = extract(convnet(), images, tmp_path, probe="paper")
    assert np.abs(paper.logits() - linear).max() > 0.1
    np.testing.assert_array_equal(extract(convnet(), images, tmp_path).logits(), linear)
    assert sum(passes) == 150


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"limit": 40}, "data"),
        ({"seed": 1}, "seed"),
        ({"taps": "0"}, "taps"),
        ({"model": convnet(nn.Tanh)}, "model code"),
    ],
)
def test_other_settings_need_overwrite(images, tmp_path, changes, cause):
    first = extract(convnet(), images, tmp_path)
    arguments = {"model": convnet(), "data": images, "output": tmp_path} | changes
    with pytest.raises(ll.LayerlensError, match=f"other {cause}"):
        extract(**arguments)
    assert ll.load(tmp_path).id == first.id
    fresh = extract(**arguments | {"output": tmp_path / "fresh"})
    np.testing.assert_allclose(extract(**arguments, overwrite=True).logits(), fresh.logits(), atol=1e-2)
    assert len(list((tmp_path / "features").iterdir())) == 1


def test_a_truncated_image_is_named_and_finished_work_is_kept(images, tmp_path, passes):
    data = shutil.copytree(images, tmp_path / "data")
    broken = data / "test" / "eel" / "7.png"
    broken.write_bytes(broken.read_bytes()[:900])
    with pytest.raises(ll.LayerlensError, match=r"eel/7\.png"):
        extract(convnet(), data, tmp_path / "run", batch_size=8)
    with pytest.raises(ll.LayerlensError, match="same `layerlens extract` again"):
        ll.load(tmp_path / "run")
    broken.unlink()
    assert len(extract(convnet(), data, tmp_path / "run", batch_size=4)) == 59
    assert sum(passes) <= 149


def test_wordnet_folders_get_imagenet_labels_and_a_baseline(tmp_path):
    write_images(tmp_path / "data", ["n01440764", "n02102040"], 10, np.random.default_rng(0))
    model = timm.create_model("test_resnet")
    model.fc.bias.data[217] = 100
    trace = extract(model, tmp_path / "data", tmp_path / "run")
    assert (set(trace.labels), len(trace.classes), trace.classes[0]) == ({0, 217}, 1000, "tench")
    assert set(trace.readings().prediction.ravel()) <= {0, 217}
    assert trace.layers[-1] == "classifier"
    assert ll.tables.baseline(trace)["accuracy"].item() == (trace.labels[trace.rows("test")] == 217).mean()


def test_corruptions_go_through_the_clean_heads_temperatures_and_policies(images, tmp_path, passes):
    clean = extract(convnet(), images, tmp_path)
    trace = extract(convnet(), images, tmp_path, corrupt=["brightness:5", "noise:1"])
    assert (trace.id, sum(passes)) == (clean.id, 150 + 2 * 30)
    bright = trace.corrupted()["brightness-5"]
    np.testing.assert_array_equal(bright.logits("cal"), clean.logits("cal"))
    assert bright.temperatures() == clean.temperatures()
    assert np.abs(bright.logits("test") - clean.logits("test")).max() > 1
    tables = ll.tables.analyze(tmp_path).tables
    change = tables["robustness"].query("corruption == 'brightness'")["accuracy_change"].to_numpy()
    assert change == pytest.approx(ll.tables.layers(bright)["accuracy"] - tables["layers"]["accuracy"])
    assert "decision_layer_change" in tables["robustness_decisions"]
    assert {"target_met", "target_met_clean"} < set(tables["robustness_policies"])
    assert extract(convnet(), images, tmp_path, probe="paper").corrupted() == {}


class Exits(nn.Module):
    def __init__(self, finish=lambda logits: logits, widths=(3, 3)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.finish = nn.ModuleList(nn.Linear(4, 4) for _ in widths), finish
        self.heads = nn.ModuleList(nn.Linear(4, width) for width in widths)

    def forward(self, x):
        return [self.finish(head(x := block(x).tanh())) for block, head in zip(self.blocks, self.heads, strict=True)]


def loaders(count=50, first_label=0):
    random = torch.Generator().manual_seed(0)
    sets = [
        TensorDataset(torch.randn(count, 4, generator=random), first_label + torch.arange(count) % 3) for _ in range(2)
    ]
    return [DataLoader(each, 16, shuffle=True, drop_last=True) for each in sets]


@pytest.mark.parametrize(
    ("finish", "raw", "laplace"),
    [(lambda z: z, True, True), (lambda z: z.mul_(2), True, False), (lambda z: z.log_softmax(1), False, False)],
)
def test_a_models_own_exits_are_its_logits(tmp_path, finish, raw, laplace):
    model, (train, test) = Exits(finish), loaders()
    trace = extract(model, train, tmp_path, test=test)
    np.testing.assert_allclose(trace.logits(), torch.stack(model(test.dataset.tensors[0])).detach(), atol=1e-5)
    assert (trace.labels.tolist(), trace.raw, bool(trace.posterior)) == (test.dataset.tensors[1].tolist(), raw, laplace)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (Exits(widths=(3, 5)), loaders(), r"\(3, 3\), \(3, 5\)"),
        (Exits(lambda z: z[:, :, None]), loaders(), "one shape"),
        (Exits(widths=(1, 1)), loaders(), "tell 2 classes apart.*--target"),
        (Exits(), loaders(first_label=1), "count from 0"),
        (Exits(), loaders()[:1] * 2, "also training samples"),
        (convnet(), loaders(), "failed on a batch of float32"),
    ],
)
def test_a_model_that_does_not_fit_its_data_is_refused(tmp_path, model, data, message):
    with pytest.raises(ll.LayerlensError, match=message):
        extract(model, data[0], tmp_path, test=data[1])


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.last = nn.Embedding(20, 8), nn.Linear(8, 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, tokens, padding_mask=None, attention_mask=None):
        padding = padding_mask if attention_mask is None else attention_mask == 0
        return self.last(self.encoder(self.words(tokens), src_key_padding_mask=padding)[:, 0])


@pytest.mark.parametrize("as_dict", [False, True])
def test_padding_never_reaches_the_features(tmp_path, as_dict):
    random = torch.Generator().manual_seed(0)
    tokens, lengths = (
        torch.randint(1, 20, (200, 12), generator=random),
        torch.randint(2, 7, (200, 1), generator=random),
    )
    labels, padding = (tokens[:, 0] > 9).long(), torch.arange(12) >= lengths

    def batches(length):
        parts = zip(*(x.split(32) for x in (tokens[:, :length], padding[:, :length], labels)), strict=True)
        return [
            {"tokens": x, "attention_mask": (~pad).long(), "labels": y} if as_dict else (x, pad, y)
            for x, pad, y in parts
        ]

    taps = ["words", "encoder.layers.0", "encoder"]
    short, long = (extract(Reader(), batches(length), tmp_path / str(length), taps=taps) for length in (6, 12))
    np.testing.assert_allclose(short.logits(), long.logits(), atol=0.02)
    assert min(short.costs.stages[1:]) > 0


class Exponential(nn.Module):
    def forward(self, x):
        return x.exp()


def test_a_nan_from_the_model_names_its_sample(tmp_path):
    train, test = loaders()
    test.dataset.tensors[0][21, 0] = 1e6
    model = nn.Sequential(nn.Linear(4, 4), Exponential(), nn.Linear(4, 3))
    model[0].weight.data = torch.eye(4)
    with pytest.raises(ll.LayerlensError, match="sample 21 at layer pool"):
        extract(model, train, tmp_path, test=test)
