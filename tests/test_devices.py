"""The device paths, on pretend devices everywhere and on real ones where they are present."""

from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from pretend_device import FREE_BYTES, aten, pretending
from samples import write_images
from test_extract import convnet
from torch import nn

import layerlens as ll
from layerlens.devices import choose_device, resident_bytes, to_device
from layerlens.extract import extract
from layerlens.heads.modules import average_down
from layerlens.training import train

PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.fixture(params=["pretend cuda", "pretend mps", "cuda", "mps"])
def on_device(request):
    """Gives the context in which the device is the default."""
    kind = request.param.removeprefix("pretend ")
    if kind == request.param and not PRESENT[kind]:
        pytest.skip(f"needs a real {kind} device")
    return nullcontext if kind == request.param else lambda: pretending(kind)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.lstm, self.last = nn.Embedding(20, 6), nn.LSTM(6, 6, batch_first=True), nn.Linear(6, 4)

    def forward(self, tokens, attention_mask):
        self.lstm.flatten_parameters()
        position = torch.arange(tokens.shape[1], device=tokens.device)[:, None] / 10
        return self.last((self.lstm(self.words(tokens) + position)[0] * attention_mask[..., None]).mean(dim=1))


def sentences():
    tokens = torch.randint(20, (120, 7), generator=torch.Generator().manual_seed(0))
    # An expanded tensor cannot be pinned as it is.
    return [(part, torch.ones(1, 7).long().expand(40, 7), (part[:, 0] > 9).long()) for part in tokens.split(40)]


def seeded(name, **options):
    torch.manual_seed(0)
    return timm.create_model(name, **options)


JOBS = {
    # Its maps are 7 and 14 wide, which MPS cannot pool adaptively to 2.
    "resnet": lambda images: (
        seeded("test_resnet", num_classes=3),
        images,
        {"probe": "strong", "image_size": 56, "limit": 30, "taps": "maxpool,layer2,pool"},
    ),
    "vit": lambda images: (seeded("test_vit", img_size=32, depth=2), images, {"image_size": 32, "limit": 30}),
    "lstm": lambda _: (Recurrent(), sentences(), {"taps": "words,lstm"}),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_device_gives_the_cpus_trace_and_predictions(on_device, name, images, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("layerlens.heads.strong_probe.MIN_STEPS", 1)
    model, data, options = JOBS[name](images)
    on_cpu = extract(model, data, tmp_path / "cpu", device="cpu", **options)
    inputs = data[0][:2] if name == "lstm" else [torch.randn(9, 3, options["image_size"], options["image_size"])]
    expected = ll.runtime.load(on_cpu.path, "budgeted", setting=1, model=model, device="cpu")(*inputs)
    with on_device():
        trace = extract(model, data, tmp_path / "device", **options)
        served = ll.runtime.load(on_cpu.path, "budgeted", setting=1, model=model, batch_size=4)
        found = served(*inputs)
        assert served.device.type != "cpu"
        torch.testing.assert_close(served.to("cpu")(*inputs).confidence, expected.confidence)
    assert not trace.provenance["device"].startswith("cpu")
    assert (trace.layers, trace.costs) == (on_cpu.layers, on_cpu.costs)
    assert min(trace.times.stages[:-1]) > 0
    assert "without layerlens's optimisations" not in capsys.readouterr().err
    np.testing.assert_allclose(trace.readings().confidence[-1], on_cpu.readings().confidence[-1], atol=0.05)
    same = found.layer == expected.layer
    assert same.float().mean() > 0.8
    torch.testing.assert_close(found.confidence[same], expected.confidence[same], rtol=0, atol=0.05)


def test_regression_and_a_model_that_cannot_be_cut(on_device, tmp_path):
    from test_models import Untraceable

    inputs = torch.randn(60, 4)
    model = Untraceable(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
    on_cpu = extract(model, [(inputs, inputs[:, 0])], tmp_path / "cpu", regression=True, device="cpu")
    with on_device():
        trace = extract(model, [(inputs, inputs[:, 0])], tmp_path / "device", regression=True)
    np.testing.assert_allclose(trace.mean, on_cpu.mean, atol=0.02)


def test_training(on_device, images, tmp_path):
    with on_device():
        history = train("msdnet-small", images, tmp_path / "net", epochs=1, limit=8)
    assert np.isfinite(history["train_loss"]).all()


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_batch_norms_are_folded_and_costs_counted_without_the_device(kind, images, tmp_path):
    with pretending(kind) as device:
        trace = extract(convnet(), images, tmp_path, limit=20)
    assert aten.convolution in device.operators
    assert not {aten.native_batch_norm, aten._native_batch_norm_legit_no_training} & device.operators
    assert trace.costs.stages == (15 * 15 * 27 * 8, 7 * 7 * 72 * 8)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_running_out_of_memory_halves_the_batch_also_in_the_timing_of_a_rerun(kind, images, tmp_path):
    expected = extract(convnet(), images, tmp_path / "roomy", device="cpu")
    with pretending(kind) as device:
        device.most_samples = 10
        for overwrite in (False, True):
            trace = extract(convnet(), images, tmp_path / "tight", overwrite=overwrite)
            np.testing.assert_allclose(trace.logits(), expected.logits(), atol=0.05)
            assert trace.times


def test_a_gpu_that_cannot_be_used_gives_the_cpu_and_the_reason(monkeypatch, capsys):
    def ones(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old.\nPlease update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    assert choose_device().type == "cpu"
    assert "driver on your system is too old" in capsys.readouterr().err
    with pytest.raises(ll.LayerlensError, match=r"cannot use cuda.*too old"):
        choose_device("cuda")


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_fitting_keeps_what_the_device_has_room_for(kind):
    with pretending(kind) as pretend:
        assert resident_bytes(pretend.device) == FREE_BYTES // 2
        assert to_device(torch.ones(1, 3).expand(4, 3), pretend.device).cpu().tolist() == [[1] * 3] * 4


@pytest.mark.parametrize("side", range(1, 20))
def test_average_down_is_torchs_adaptive_pooling(side):
    maps = torch.randn(2, 3, side, 11)
    for size in ((1, 1), (2, 2), (3, 6), (5, 11), (10, 4)):
        torch.testing.assert_close(average_down(maps, *size), nn.functional.adaptive_avg_pool2d(maps, size))


def test_an_optimisation_that_fails_is_reported(images, tmp_path, monkeypatch, capsys):
    expected = extract(convnet(), images, tmp_path / "fast")
    monkeypatch.setattr("layerlens.models.optimising.fuse_conv_bn_weights", lambda weight, bias, *_: (2 * weight, bias))
    np.testing.assert_allclose(extract(convnet(), images, tmp_path / "plain").logits(), expected.logits(), atol=0.05)
    assert "without layerlens's optimisations, which failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ranks_here", "device", "backend"), [(1, None, "cpu:gloo,cuda:nccl"), (2, None, "gloo"), (1, "cuda:0", "gloo")]
)
def test_ranks_that_may_share_a_gpu_do_without_nccl(ranks_here, device, backend, images, tmp_path, monkeypatch):
    def start(name, **_):
        raise ConnectionAbortedError(name)

    for name, value in {"WORLD_SIZE": 2, "RANK": 0, "LOCAL_WORLD_SIZE": ranks_here}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("torch.distributed.init_process_group", start)
    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    with pretending("cuda"):
        with pytest.raises(ConnectionAbortedError, match=f"^{backend}$"):
            train("vit-small", images, tmp_path / "net", device=device)
        with pytest.raises(ConnectionAbortedError, match=r"^gloo$"):
            extract(convnet(), images, tmp_path / "run", device=device)


def test_ranks_cannot_train_on_mps(images, tmp_path, monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with pretending("mps"), pytest.raises(ll.LayerlensError, match="--device cpu"):
        train("vit-small", images, tmp_path / "net")


def test_large_images_in_parquet_train_without_pread(tmp_path, monkeypatch):
    import pandas as pd

    monkeypatch.delattr("os.pread", raising=False)
    files = sorted(write_images(tmp_path / "data", ["a", "b"], 3, np.random.default_rng(0), size=80).glob("*/*"))
    pd.DataFrame({"image": [file.read_bytes() for file in files], "label": [0, 0, 0, 1, 1, 1]}).to_parquet(
        tmp_path / "a.parquet"
    )
    history = train("vit-small", tmp_path / "a.parquet", tmp_path / "net", epochs=1, precision="float32")
    assert history["test_error"].notna().all()
