"""Models that are awkward to cut or to pool."""

import numpy as np
import pytest
import timm
import torch
from test_models import features
from torch import nn

import layerlens as ll
from layerlens.extract import extract


class Block(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.linear, self.work = nn.Linear(6, 6), work

    def forward(self, x):
        return self.work(self.linear(x)).tanh()


def assigned(x):
    x[:, 0] = 1
    return x


def without_gradients(x):
    with torch.no_grad():
        return x + torch.ones(6, device=x.device)


AWKWARD = {
    "branches on its data": lambda x: x if x.abs().max() < 1e9 else -x,
    "calls len": lambda x: x.view(len(x), -1).view(x.shape),
    "loops over samples": lambda x: torch.stack([row * 2 for row in x]),
    "uses NumPy": lambda x: torch.from_numpy(np.sin(x.detach().numpy())),
    "assigns to a slice": assigned,
    "has a no_grad block": without_gradients,
    "branches on the length": lambda x: x * 2 if x.shape[1] > 6 else x,
    "unrolls the length": lambda x: torch.stack([x[:, at] * (at + 1) for at in range(x.shape[1])], dim=1),
    "folds the batch": lambda x: x.reshape(x.shape[0] * x.shape[1], 6).relu().reshape(x.shape),
}


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(dim=1)


@pytest.mark.parametrize("name", AWKWARD)
def test_blocks_can_be_skipped_at_any_length_and_batch_size(name, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(Block(AWKWARD[name]), Block(AWKWARD[name]), Mean(), nn.Linear(6, 2))
    inputs = [torch.randn(40, length, 6) for length in (5, 9, 1)]
    extract(model, [(x, model(x).argmax(dim=1) ^ (torch.arange(40) < 5)) for x in inputs[:2]], tmp_path, taps="0,pool")
    served = ll.runtime.load(tmp_path, "budgeted", setting=1, model=model, batch_size=7)
    result, expected = served.stream(inputs), torch.cat([model(x) for x in inputs]).softmax(dim=1).amax(dim=1)
    at_end = result.layer == 1
    assert 0 < at_end.sum() < 120
    torch.testing.assert_close(result.confidence[at_end].float(), expected[at_end], rtol=0, atol=1e-5)


def test_images_of_several_sizes(tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=2).eval()
    batches = [(torch.randn(6, 3, *size), torch.arange(6) % 2) for size in ((32, 32), (64, 96), (72, 66), (33, 32))]
    trace = extract(model, batches, tmp_path, taps="layer1,pool")
    expected = torch.cat([model(x) for x, _ in batches]).detach().numpy()
    np.testing.assert_allclose(trace.logits()[-1], expected[trace.ids], atol=1e-5)


class Centred(nn.Sequential):
    def forward(self, x):
        mean = x.mean(dim=0)
        return self[1](self[0](x - mean) + mean)


def test_a_value_that_mixes_the_samples_cannot_pass_an_exit(tmp_path):
    model = Centred(nn.Linear(6, 6), nn.Linear(6, 5))
    extract(model, [(torch.randn(60, 6), torch.arange(60) % 2)], tmp_path, taps="0,1")
    with pytest.raises(ll.LayerlensError, match="one row per sample"):
        ll.runtime.load(tmp_path, "stability", model=model)


LATE_TOKENS = {
    "cait_xxs24_224": ({"depth": 2, "embed_dim": 24}, "blocks.1"),
    "xcit_nano_12_p16_224": ({"depth": 2}, "blocks.1"),
    "convit_tiny": ({"depth": 3, "local_up_to_layer": 2}, "blocks.1"),
}


@pytest.mark.parametrize("name", LATE_TOKENS)
def test_patches_are_averaged_until_the_class_token_joins(name):
    options, tap = LATE_TOKENS[name]
    model, images, seen = timm.create_model(name, img_size=64, **options).eval(), torch.randn(4, 3, 64, 64), []
    late = "blocks.2" if name.startswith("convit") else "norm"
    tapped, _, (early, joined, *_) = features(model, images, [tap, late])
    for each in (tap, late):
        model.get_submodule(each).register_forward_hook(lambda _, __, output: seen.append(output))
    model(images)
    torch.testing.assert_close((early, joined), (seen[0].mean(dim=1), seen[1][:, 0]), rtol=1e-3, atol=1e-4)
    assert tapped.sites[0].layout.patches == (4, 4)


class Permuted(nn.Module):
    """`layer` works on the input's axes in `order`, and its result is put back."""

    def __init__(self, layer, order):
        super().__init__()
        self.layer, self.order = layer, order

    def forward(self, x):
        return x + self.layer(x.permute(self.order)).relu().permute(np.argsort(self.order).tolist()).contiguous()


@pytest.mark.parametrize(
    ("layer", "order", "positions"),
    [
        (nn.Conv2d(8, 8, 3, padding=1), (0, 3, 1, 2), (1, 2)),
        (nn.Linear(8, 8), (0, 1, 2, 3), (1, 2)),
        (nn.Linear(8, 8), (0, 2, 3, 1), (2, 3)),
        (nn.Conv1d(8, 8, 3, padding=1), (0, 2, 1), (1,)),
        (nn.Linear(8, 8), (0, 2, 1), (2,)),
    ],
)
def test_channels_are_found_when_every_axis_has_their_size(layer, order, positions):
    model, inputs = nn.Sequential(Permuted(layer, order)), torch.randn(5, *[8] * (len(order) - 1))
    torch.testing.assert_close(features(model, inputs, ["0"])[2][0], model(inputs).mean(dim=positions).detach())
