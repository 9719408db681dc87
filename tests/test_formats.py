"""Files that each released format version wrote. They must open in every later layerlens, so never regenerate them."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pytest
import released_models
import torch
from PIL import Image
from torch import nn

import layerlens as ll
from layerlens.heads.files import load_heads
from layerlens.models.adapters import load_model

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = sorted(FIXTURES.glob("v*"))


def network():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) % 7 - 2).view_as(weight) / 8
    return model


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_stored_data_keeps_opening(folder, tmp_path):
    expected, trace = json.loads((folder / "expected.json").read_text()), ll.load(folder / "run")
    assert np.abs(trace.logits()).sum() == pytest.approx(expected["logits"])
    assert trace.laplace().readings().confidence.sum() == pytest.approx(expected["laplace"], rel=1e-4)
    assert ll.Policy.load(folder / "run").exits(trace).tolist() == expected["exits"]

    model = ll.runtime.load(folder / "run", model=network())
    images = [Image.open(io.BytesIO(png)) for png in trace.thumbnails().values()]
    tested = trace.rows("test")
    result = model(model.preprocess(images))
    assert result.layer.tolist() == np.take(expected["exits"], tested).tolist()
    np.testing.assert_allclose(result.confidence, trace.readings().confidence[result.layer, tested], atol=1e-3)

    regression = ll.load(folder / "regression")
    assert regression.mean.sum() + regression.variance.sum() == pytest.approx(expected["regression"])
    assert load_heads(folder / "regression/heads/bayesian.safetensors")[0][0].noise == regression.noise[0]
    (strong,), _ = load_heads(folder / "strong.safetensors")
    assert strong(torch.ones(1, 12))[0].tolist() == pytest.approx(expected["strong"], rel=1e-4)

    (tmp_path / "checkpoint").write_bytes(gzip.decompress((folder / "checkpoint.safetensors.gz").read_bytes()))
    loaded = load_model(tmp_path / "checkpoint")
    assert (loaded.name, loaded.namings, len(loaded.checkpoint.trained)) == ("vit-small", [["a", "b"]], 20)
    assert all((weight == 0.5).all() for weight in loaded.module.parameters())


@pytest.mark.parametrize("name", ["named", "cait"])
def test_a_version_1_run_predicts_as_its_trace_says(name):
    run, (network, inputs) = FIXTURES / "migrations" / name, getattr(released_models, name)()
    trace = ll.load(run)
    for layer, expected in enumerate(trace.readings().confidence):
        found = ll.runtime.load(run, "static", setting=layer, model=network)(**inputs)
        np.testing.assert_allclose(found.confidence.numpy()[trace.ids], expected, atol=1e-4)


def test_a_version_2_token_head_keeps_its_answer():
    (head,), _ = load_heads(FIXTURES / "v2" / "tokens.safetensors")
    expected = json.loads((FIXTURES / "v2" / "expected.json").read_text())["tokens"]
    assert head(torch.arange(8.0)[None])[0].tolist() == pytest.approx(expected, rel=1e-4)


def test_a_drop_on_a_version_1_run_is_against_its_classifier():
    run, (network, inputs) = FIXTURES / "migrations" / "named", released_models.named()
    found = ll.runtime.load(run, ll.plan(ll.load(run), max_drop=0), model=network)(**inputs)
    torch.testing.assert_close(found.confidence.float(), network(**inputs).softmax(dim=1).amax(dim=1).detach())


def test_a_version_1_run_refuses_other_code():
    changed = network()
    changed[1] = nn.Tanh()
    with pytest.raises(ll.LayerlensError, match="its code has changed"):
        ll.runtime.load(FIXTURES / "v1" / "run", model=changed)
