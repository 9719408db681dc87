"""The user's own classifier: its classes, their order, and its place as the last exit."""

import json

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from samples import encoded, picture, write_images
from timm.data import ImageNetInfo
from timm.utils import natural_key
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import layerlens as ll
from layerlens.extract import extract

NUMBERS = [str(number) for number in range(12)]


def write_greys(folder, names, count=12, seed=0):
    """The class at place i of `names` has the grey level 20 i + 10."""
    random = np.random.default_rng(seed)
    for level, name in enumerate(names):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = 20 * level + 10 + random.integers(-4, 5, (4, 4, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


class Perfect(nn.Module):
    """Output j is for the class `order[j]`, among `names` as `write_greys` paints them."""

    def __init__(self, names, order, exits=False):
        super().__init__()
        self.exits, self.first, self.last = exits, nn.Conv2d(3, 1, 1), nn.Linear(1, len(order))
        centres = torch.tensor([(20 * names.index(name) + 10) / 255 for name in order])
        self.first.load_state_dict({"weight": torch.full((1, 3, 1, 1), 1 / 3), "bias": torch.zeros(1)})
        self.last.load_state_dict({"weight": 2000 * centres[:, None], "bias": -1000 * centres**2})

    def forward(self, x):
        logits = self.last(self.first(x).mean((2, 3)))
        return [logits / 2, logits + 1] if self.exits else logits


def own_accuracy(trace):
    prediction = trace.baseline.prediction if trace.baseline else trace.readings().prediction[-1]
    return (prediction == trace.labels).mean()


@pytest.mark.parametrize("exits", [True, False])
def test_a_loaders_labels_are_the_users(tmp_path, exits):
    data = ImageFolder(write_greys(tmp_path / "data", NUMBERS), ToTensor())
    trace = extract(Perfect(NUMBERS, data.classes, exits), DataLoader(data, 16), tmp_path / "run")
    assert (own_accuracy(trace), list(trace.classes)) == (1, data.classes)


MIXED = ["class2", "class10", "Zebra", "ant", "class1", "Bee"]


@pytest.mark.parametrize("exits", [True, False])
@pytest.mark.parametrize(
    ("names", "order"),
    [(NUMBERS, sorted(NUMBERS)), (NUMBERS, NUMBERS), (MIXED, sorted(MIXED, key=natural_key)), (MIXED, sorted(MIXED))],
)
def test_folders_take_the_order_that_the_models_answers_bear_out(tmp_path, names, order, exits):
    trace = extract(Perfect(names, order, exits), write_greys(tmp_path / "data", names), tmp_path / "run")
    assert (own_accuracy(trace), list(trace.classes)) == (1, order)


def test_an_order_that_the_answers_leave_open_is_asked_for(tmp_path):
    names = ["a", "b", "c", "d2", "d10"]
    model = Perfect(names, names)
    model.last.bias.data[3:] = -1e6
    with pytest.raises(ll.LayerlensError, match="--classes"):
        extract(model, write_greys(tmp_path / "data", names), tmp_path / "run")
    assert extract(model, tmp_path / "data", tmp_path / "run", classes=names).classes == tuple(names)


def test_a_classifier_at_chance_is_called_out_before_the_pass_and_certifies_nothing(tmp_path, capsys):
    order = list("dcab")
    model, data = Perfect(list("abcd"), order), write_greys(tmp_path / "data", "abcd", 40)
    trace = extract(model, data, tmp_path / "run")
    before, _, after = capsys.readouterr().err.partition("no better than guessing")
    assert ("Held-out" in before, "Held-out" in after, "--classes" in after) == (False, True, True)
    with pytest.raises(ll.NotCertified, match="at chance"):
        ll.plan(trace, max_drop=0.1)
    assert own_accuracy(extract(model, data, tmp_path / "ordered", classes=order)) == 1
    probed = extract(model, data, tmp_path / "run", classifier=False)
    assert "the last probe" in ll.plan(probed, max_drop=0.1).promise


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("renamed", [None, list("ABCD")])
def test_a_test_loader_that_lacks_a_class_is_matched_by_name(tmp_path, wrapped, renamed):
    write_greys(tmp_path / "train", "abcd")
    write_greys(tmp_path / "test", "abcd", seed=1)
    for file in tmp_path.glob("test/a/*"):
        file.unlink()
    (tmp_path / "test/a").rmdir()
    sets = [ImageFolder(tmp_path / name, ToTensor()) for name in ("train", "test")]
    train, test = (DataLoader(Subset(each, range(len(each))) if wrapped else each, 16) for each in sets)
    trace = extract(Perfect(list("abcd"), "abcd"), train, tmp_path / "run", test=test, classes=renamed)
    assert (own_accuracy(trace), list(trace.classes)) == (1, renamed or list("abcd"))


@pytest.mark.parametrize("respelled", [{517: "crane2"}, {517: "crane", 639: "maillot, tank suit"}, {3: "Galeocerdo"}])
def test_imagenets_names_as_the_hub_lists_them_keep_the_classifier(tmp_path, respelled):
    import pyarrow as pa
    import pyarrow.parquet as pq

    imagenet = ImageNetInfo()
    names = [respelled.get(label, imagenet.index_to_description(label)) for label in range(1000)]
    labels, random = [3, 134, 517, 639] * 5, np.random.default_rng(0)
    info = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
    table = pa.table(
        {"image": [encoded(picture(0, random)) for _ in labels], "label": labels},
        metadata={"huggingface": json.dumps(info)},
    )
    pq.write_table(table, tmp_path / "a.parquet")
    trace = extract(
        timm.create_model("test_resnet"), tmp_path / "a.parquet", tmp_path / "run", image_size=32, taps="pool"
    )
    assert trace.baseline is not None
    assert trace.labels.tolist() == [labels[int(name.rpartition("#")[2])] for name in trace.ids]


def test_a_classifier_that_is_dropped_for_one_name_says_so(tmp_path, capsys):
    write_images(tmp_path / "data", ["tench", "goldfish", "gldfish"], 4, np.random.default_rng(0))
    assert (
        extract(timm.create_model("test_resnet"), tmp_path / "data", tmp_path / "run", image_size=32).baseline is None
    )
    assert "no class named gldfish" in capsys.readouterr().err


def test_interpolation_is_chosen_stored_and_reused(images, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3).eval()
    trace = extract(model, images, tmp_path, interpolation="nearest", limit=20)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model) | {"interpolation": "nearest"})
    pictures = [Image.open(images / name) for name in trace.ids]
    inputs = torch.stack(list(map(transform, pictures)))
    np.testing.assert_allclose(trace.logits()[-1], model(inputs).detach(), atol=1e-5)
    torch.testing.assert_close(ll.runtime.load(tmp_path, "stability", model=model).preprocess(pictures), inputs)


SOURCE = """
import torchvision
from torch import nn

def vision():
    return torchvision.models.resnet18(num_classes=3)

class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU())
        self.classifier = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        return self.classifier(self.body(x)).mean((2, 3)) * 3

def own():
    return Own()
"""


@pytest.mark.parametrize("name", ["test_resnet", "nets.py:vision", "nets.py:own"])
def test_by_default_the_last_exit_is_the_users_model(name, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(SOURCE)
    exec(SOURCE, built := {})
    torch.manual_seed(1)
    model = built[name.partition(":")[2]]() if ":" in name else timm.create_model(name, num_classes=3)
    model(torch.rand(8, 3, 32, 32))
    torch.save({"state_dict": model.eval().state_dict()}, "stored")
    # As in the hub's cache.
    (tmp_path / "weights.pt").symlink_to("stored")
    trace = extract(name, images, "run", weights="weights.pt", image_size=32)
    last = len(trace.layers) - 1
    served = ll.runtime.load("run", "static", setting=last, model=name if ":" in name else None)
    logits = model(served.preprocess([Image.open(images / name) for name in trace.ids])).detach()
    assert trace.layers[-1] == "classifier"
    np.testing.assert_allclose(trace.logits()[-1], logits, atol=1e-4)
    assert ll.runtime.predict(served, images)["prediction"].tolist() == logits.argmax(dim=1).tolist()
    tables = ll.tables.analyze(trace).tables
    assert tables["layers"]["temperature"][last] > 0
    assert all(last in set(tables[table]["layer"]) for table in ("reliability", "sets"))
    assert np.isfinite(trace.laplace().logits()).all()


def parity(finish=(), outputs=2):
    """Right on every sample, by a product that no linear probe on its first layer can read."""

    class Product(nn.Module):
        def forward(self, x):
            return x[:, :1] * x[:, 1:]

    model = nn.Sequential(nn.Linear(2, 2), Product(), nn.Linear(1, outputs), *finish)
    model[0].load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    model[2].load_state_dict({"weight": torch.tensor([[0.0], [4]])[-outputs:], "bias": torch.zeros(outputs)})
    return model


@pytest.fixture(scope="module")
def parities(tmp_path_factory):
    file = tmp_path_factory.mktemp("parity") / "data.parquet"
    frame = pd.DataFrame(np.random.default_rng(0).normal(0.7, 1, (4000, 2)), columns=["a", "b"])
    frame.assign(label=(frame["a"] * frame["b"] > 0).astype(int)).to_parquet(file)
    return file


@pytest.mark.parametrize("probe", ["linear", "paper"])
def test_a_drop_and_the_full_model_mean_the_users_classifier(parities, tmp_path, probe):
    trace = extract(parity(), parities, tmp_path, taps="0", probe=probe)
    assert len(trace.layers) == (1 if probe == "paper" else 2)
    assert ll.tables.layers(trace)["accuracy"][0] < 0.9
    (policy := ll.plan(trace, max_drop=0.01, cost="macs")).save(tmp_path)
    assert "the full model" in policy.promise
    tables = ll.tables.analyze(tmp_path, only="policies").tables
    assert (tables["certified"]["full_accuracy"].item(), tables["certified"]["accuracy"].item() > 0.99) == (1, True)
    result = ll.runtime.bench(ll.runtime.load(tmp_path, model=parity()), parities)
    assert (result["full_accuracy"], result["accuracy"]) == (1, tables["certified"]["accuracy"].item())
    assert ll.plan(trace, max_drop=0).gates[-1].name == "classifier"
    assert "exits_by_class" in ll.figures.regenerate(tmp_path, formats=["png"])[0].figures


@pytest.mark.parametrize("taps", [None, "0"])
@pytest.mark.parametrize(
    ("outputs", "finish"),
    [(1, []), (1, [nn.Sigmoid()]), (1, [nn.Flatten(0)]), (2, [nn.Softmax(1)]), (2, [nn.LogSoftmax(1)])],
    ids=["one logit", "sigmoid", "flat", "softmax", "log-softmax"],
)
def test_any_form_of_output_is_the_classifier(parities, tmp_path, outputs, finish, taps):
    trace = extract(parity(finish, outputs), parities, tmp_path, taps=taps, limit=300)
    rows = pd.read_parquet(parities).iloc[[int(name.rpartition("#")[2]) for name in trace.ids]]
    expected = 1 / (1 + np.exp(-4 * abs(rows["a"] * rows["b"])))
    assert (trace.layers[-1], own_accuracy(trace)) == ("classifier", 1)
    np.testing.assert_allclose(trace.readings().confidence[-1], expected, atol=1e-5)
    served = ll.runtime.load(tmp_path, "static", setting=len(trace.layers) - 1, model=parity(finish, outputs))
    np.testing.assert_allclose(served(torch.tensor(rows[["a", "b"]].to_numpy())).confidence, expected, atol=1e-5)
