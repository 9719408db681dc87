"""The model that runs is the model that was certified, whatever its host does."""

import copy
import io
import shutil
import subprocess
import sys
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat

import numpy as np
import pytest
import torch
from PIL import Image
from test_extract import Reader, convnet
from torch import nn

import layerlens as ll
from layerlens.extract import extract, list_layers
from layerlens.files.arrays import read_arrays


def assert_same(found, expected):
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    trace = extract(convnet(), images, tmp_path_factory.mktemp("run"))
    ll.plan(trace, accuracy=0.5).save(trace.path)
    return trace.path


@pytest.fixture(scope="module")
def served(run):
    return ll.runtime.load(run, "budgeted", setting=1, model=convnet(), batch_size=8)


@pytest.fixture(scope="module")
def pixels(served, images):
    return served.preprocess(map(Image.open, sorted(images.glob("test/*/*"))))


def sentences(count=240, length=9):
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, 20, (count, length), generator=random)
    mask = (torch.arange(length) < torch.randint(2, length - 2, (count, 1), generator=random)).long()
    return tokens, mask, (tokens[:, 0] > 9).long()


class Bert(Reader):
    """Its mask's name sorts before its tokens'."""

    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask=attention_mask)


def as_batches(tokens, mask, labels, by_name):
    parts = zip(tokens.split(40), mask.split(40), labels.split(40), strict=True)
    return [{"attention_mask": m, "input_ids": x, "labels": y} if by_name else (x, m, y) for x, m, y in parts]


@pytest.mark.parametrize("by_name", [False, True])
def test_inputs_by_position_by_name_or_as_a_mapping_are_the_same(tmp_path, by_name):
    tokens, mask, labels = sentences()
    trace = extract(Bert(), as_batches(tokens, mask, labels, by_name), tmp_path, taps="words,encoder", classifier=False)
    model, named = (
        ll.runtime.load(tmp_path, "static", setting=0, model=Bert()),
        {"input_ids": tokens, "attention_mask": mask},
    )
    expected = model(tokens, mask)
    np.testing.assert_allclose(expected.confidence.numpy()[trace.ids], trace.readings().confidence[0], atol=1e-4)
    for found in (
        model(**named),
        model(tokens, attention_mask=mask.bool()),
        model(UserDict(named)),
        model.stream([UserDict(named, labels=labels)]),
        model(*(nn.functional.pad(tensor, (0, 5)) for tensor in (tokens, mask))),
    ):
        assert_same(found, expected)
    with pytest.raises(ll.LayerlensError, match=r"made with the inputs .*attention_mask"):
        model(tokens)
    mask[3] = 0
    with pytest.raises(ll.LayerlensError, match="Sample 3 is all padding"):
        model(**named)
    with pytest.raises(ll.LayerlensError, match="Sample 3 is all padding"):
        extract(Bert(), as_batches(tokens, mask, labels, by_name), tmp_path / "other", taps="words")


def test_a_fully_padded_row_does_not_invert_a_padding_mask(tmp_path):
    tokens, mask, labels = sentences()
    mask[3] = 0
    with pytest.raises(ll.LayerlensError, match="Sample 3 is all padding"):
        extract(Reader(), [(tokens, mask == 0, labels)], tmp_path, taps="words")


def test_a_users_own_mask_function_must_be_given_again(tmp_path):
    tokens, mask, labels = sentences()
    options = {"token_mask": lambda tokens, _: tokens > 1}
    trace = extract(Bert(), [(tokens.clamp(min=2) * mask, mask, labels)], tmp_path, taps="words", **options)
    with pytest.raises(ll.LayerlensError, match="token_mask="):
        ll.runtime.load(trace.path, "stability", model=Bert())
    assert ll.runtime.load(trace.path, "stability", model=Bert(), **options).classes == ("0", "1")


class Halved(nn.Sequential):
    def forward(self, x):
        return super().forward(x) / 2


@pytest.mark.parametrize("changed", [convnet(nn.Tanh), convnet(lambda: nn.LeakyReLU(0.05)), Halved(*convnet())])
def test_the_same_weights_under_other_code_are_refused(run, changed):
    with pytest.raises(ll.LayerlensError, match="its code has changed"):
        ll.runtime.load(run, model=changed)


def test_only_code_that_the_user_names_is_run_and_such_a_model_can_be_saved(images, pixels, tmp_path):
    lines = ["from pathlib import Path", "from torch import nn", "Path(__file__).with_name('ran').touch()"]
    lines += ["class Net(nn.Sequential): ...", "def build():"]
    lines += ["    return Net(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())"]
    (tmp_path / "net.py").write_text("\n".join(lines))
    before = list(sys.path)
    extract(f"{tmp_path}/net.py:build", images, tmp_path / "run")
    (tmp_path / "ran").unlink()
    with pytest.raises(ll.LayerlensError, match=r"--model .*net\.py:build"):
        ll.runtime.load(tmp_path / "run", "stability")
    assert (not (tmp_path / "ran").exists(), sys.path) == (True, before)
    model = ll.runtime.load(tmp_path / "run", "stability", model=f"{tmp_path}/net.py:build")
    torch.save(model, tmp_path / "model.pt")
    assert_same(torch.load(tmp_path / "model.pt", weights_only=False)(pixels), model(pixels))


def broken(pixels, value):
    pixels = pixels.clone()
    pixels[13, 0, 5, 5] = value
    return pixels


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: broken(x, torch.nan), "Sample 13 has NaN or infinity in `input`"),
        (lambda x: broken(x, -torch.inf), "Sample 13 has NaN or infinity in `input`"),
        (lambda x: (255 * x).to(torch.uint8), "`input` is uint8"),
        (lambda x: x[:, 0], "`input` must be a tensor with 4 axes"),
    ],
)
def test_inputs_that_would_get_a_wrong_answer_are_refused(served, pixels, tmp_path, change, message):
    with pytest.raises(ll.LayerlensError, match=message):
        served(change(pixels))
    labels = torch.arange(len(pixels)) % 3
    with pytest.raises(ll.LayerlensError, match=message):
        extract(convnet(), [(pixels / 2, labels)], tmp_path, test=[(change(pixels), labels)])


def test_a_first_batch_of_uint8_is_refused(pixels, tmp_path):
    with pytest.raises(ll.LayerlensError, match=r"uint8 .* as `input`"):
        extract(convnet(), [(pixels.to(torch.uint8), torch.arange(len(pixels)) % 3)], tmp_path)


def test_a_stream_may_reuse_its_buffer(served, pixels):
    buffer = torch.empty_like(pixels[:5])
    assert_same(served.stream(buffer.copy_(batch) for batch in pixels.split(5)), served(pixels))


def test_the_callers_inputs_are_left_unchanged(pixels, tmp_path):
    model, inputs = nn.Sequential(nn.ReLU(inplace=True), convnet()), pixels - 0.5
    extract(model, [(inputs, torch.arange(len(pixels)) % 3)], tmp_path)
    ll.runtime.load(tmp_path, "stability", model=model)(inputs)
    assert torch.equal(inputs, pixels - 0.5)


def test_an_endless_stream_hands_out_samples_as_they_finish(served, pixels):
    expected, seen = served(pixels), []
    for finished in islice(served.as_finished(repeat(pixels)), 40):
        assert torch.is_grad_enabled()
        assert_same(finished[1:], (column[finished.position % len(pixels)] for column in expected))
        seen += finished.position.tolist()
    assert len(set(seen)) == len(seen) > len(pixels)


def test_threads_share_a_fresh_model_while_others_load_and_run(run, served, pixels):
    model, other = ll.runtime.load(run, "budgeted", setting=1, model=convnet(), batch_size=8), convnet().eval()
    expected, plain, loaded = served(pixels), other(pixels), threading.Event()

    def serve():
        while not loaded.is_set():
            assert_same(model(pixels), expected)
            torch.testing.assert_close(other(pixels), plain)

    with ThreadPoolExecutor(4) as pool:
        servers = [pool.submit(serve) for _ in range(4)]
        try:
            ll.runtime.load(run, model=convnet())
        finally:
            loaded.set()
        for server in servers:
            server.result()


HOST = """
import ctypes, sys, torch
from test_extract import convnet
import layerlens as ll

class Library(ctypes.CDLL):
    def __getitem__(self, name):
        assert name != "mallopt"
        return super().__getitem__(name)

def state():
    backends = torch.backends
    flags = [backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.allow_tf32]
    return [*flags, torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()]

ctypes.CDLL, network = Library, convnet()
before = state()
model = ll.runtime.load(sys.argv[1], model=network)
for _ in model.as_finished([torch.zeros(2, 3, 32, 32)]):
    assert state() == before
"""


def test_a_server_needs_no_samples_and_its_process_is_left_alone(run, pixels, tmp_path, request):
    shutil.copytree(run / "heads", tmp_path / "heads")
    shutil.copy(run / "policy.json", tmp_path)
    assert_same(ll.runtime.load(tmp_path, model=convnet())(pixels), ll.runtime.load(run, model=convnet())(pixels))
    reference = read_arrays(next(tmp_path.glob("heads/check-*")))["input0"]
    assert not np.isin(reference.round(6), np.float32(np.arange(256) / 255).round(6)).all(axis=(1, 2, 3)).any()
    subprocess.run([sys.executable, "-c", HOST, tmp_path], check=True, cwd=request.path.parent)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode, run, served, pixels, images, tmp_path):
    with mode():
        trace = extract(convnet(), images, tmp_path)
        listed = list_layers(convnet(), shape=(3, 32, 32))
        found = ll.runtime.load(run, "budgeted", setting=1, model=convnet())(pixels.clone())
    assert (trace.id, listed["macs"].tolist()) == (ll.load(run).id, np.cumsum(trace.costs.stages).tolist())
    assert_same(found, served(pixels))


def test_one_image_and_saved_or_copied_models(run, served, pixels, images, tmp_path):
    assert_same(served(served.preprocess(Image.open(images / "test/cat/0.png"))), served(pixels[:1]))
    assert_same(copy.deepcopy(served)(pixels), served(pixels))
    certified = ll.runtime.load(shutil.copytree(run, tmp_path / "run"), model=convnet())
    torch.save(certified, file := io.BytesIO())
    shutil.rmtree(tmp_path / "run")
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(pixels), certified(pixels))


def test_world_size_without_rank_is_one_process(run, images, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert extract(convnet(), images, tmp_path).id == ll.load(run).id
