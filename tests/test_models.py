import copy

import numpy as np
import pytest
import timm
import torch
from samples import Trap
from torch import nn

from layerlens import LayerlensError, onednn
from layerlens.devices import CPU
from layerlens.extract import list_layers
from layerlens.extract.extractor import Extractor
from layerlens.extract.lineup import Lineup
from layerlens.heads.modules import LinearHead
from layerlens.models.adapters import load_model
from layerlens.models.staged import StagedModel
from layerlens.models.tapped import TappedModel
from layerlens.training.architectures import build_network

TINY = {
    "resnet18": ({}, lambda x: x.mean((2, 3))),
    "resnet50": ({}, lambda x: x.mean((2, 3))),
    "test_efficientnet": ({}, lambda x: x.mean((2, 3))),
    "test_convnext": ({}, lambda x: x.mean((2, 3))),
    "test_vit": ({"img_size": 64, "depth": 12}, lambda x: x[:, 0]),
    "vit_tiny_patch16_224": ({"img_size": 64, "depth": 3, "global_pool": "avg"}, lambda x: x[:, -16:].mean(1)),
    # 16 channels on a 16 x 16 map, so that the shape cannot tell which axis is which.
    "swin_tiny_patch4_window7_224": (
        {"img_size": 64, "embed_dim": 16, "window_size": 4, "depths": (2, 2), "num_heads": (2, 2)},
        lambda x: x.mean((1, 2)),
    ),
}


def tapped_model(model, inputs, taps=None):
    return TappedModel(load_model(model), (inputs,), taps)


def features(model, inputs, taps=None, dtype=torch.float32):
    tapped = tapped_model(model, inputs, taps)
    extractor = Extractor(StagedModel(tapped.entry, tapped.taps, (inputs,), dtype, CPU), tapped.sites)
    widths = [site.layout.shape[0] for site in tapped.sites]
    return tapped, extractor, extractor((inputs.clone(),))["pooled"].split(widths, dim=1)


def operators(stages):
    return [str(node.target) for stage in stages for node in stage.body.graph.nodes]


def with_running_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
                tensor.uniform_(0.5, 1)
    return model


@pytest.mark.parametrize(
    ("name", "private"), [*((name, True) for name in TINY), ("resnet18", False), ("test_vit", False)]
)
def test_stages_give_what_hooks_on_the_plain_model_give(name, private, monkeypatch):
    if not private:
        monkeypatch.setattr("layerlens.onednn._OPERATORS", ["_removed_from_torch"])
    torch.manual_seed(0)
    options, pool = TINY[name]
    model, images = (with_running_statistics(timm.create_model(name, **options)).eval(), torch.randn(5, 3, 64, 64))
    tapped, extractor, ours = features(model, images)
    stages = extractor.model.stages((images,))
    assert extractor.model.is_optimised
    assert not any(None in stage.roles for stage in stages)
    assert "aten.batch_norm.default" not in operators(stages[2:])
    assert any("packed" in operator for operator in operators(stages)) == (private and onednn.supports(CPU))
    theirs = []
    for site in tapped.sites[:-1]:
        model.get_submodule(site.name).register_forward_hook(lambda _, __, output: theirs.append(pool(output)))
    with torch.no_grad():
        theirs.append(model.forward_head(model.forward_features(images), pre_logits=True))
        for mine, expected in zip(ours, theirs, strict=True):
            torch.testing.assert_close(mine, expected, rtol=1e-3, atol=1e-4 * expected.abs().max())
        assert tapped.own_head(-1)(ours[-1]).argmax(dim=1).tolist() == model(images).argmax(dim=1).tolist()
    torch.testing.assert_close(
        extractor((images[2:3],))["pooled"][0], torch.cat(ours, dim=1)[2], rtol=1e-3, atol=1e-5 * ours[-1].abs().max()
    )


@pytest.mark.parametrize(
    ("name", "taps", "blocks"),
    [
        ("resnet50", None, "1.0 1.2 2.0 2.3 3.0 3.3 3.5 4.0 4.1"),
        ("resnet101", None, "1.0 1.2 2.0 2.3 3.0 3.11 3.22 4.0 4.1"),
        ("resnet18", None, "1.0 1.1 2.0 2.1 3.0 3.1 4.0"),
        ("resnet18", "paper", "1.0 1.1 2.0 2.1 3.0 3.1 3.1 4.0 4.1"),
    ],
)
def test_resnet_anchors(name, taps, blocks):
    listed = list_layers(name, taps=taps, shape=(3, 32, 32))
    assert listed["name"].tolist() == ["conv1", "maxpool", *(f"layer{block}" for block in blocks.split()), "pool"]


def test_fused_attention_is_counted():
    listed = list_layers("vit_tiny_patch16_224")
    tokens, width = 197, 192
    assert len(listed) == 12
    assert np.diff(listed["macs"]).tolist() == [12 * tokens * width**2 + 2 * tokens**2 * width] * 11


class Untraceable(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() > -1e9 else -x)


@pytest.mark.parametrize("kind", [nn.Sequential, Untraceable])
def test_a_tap_is_read_before_an_in_place_relu(kind):
    model = kind(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 3))
    model[0].load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    _, extractor, found = features(model, torch.tensor([[-1.0, 2]]), ["1", "0"])
    assert [found[0].tolist(), found[1].tolist()] == [[[-1, 2]], [[0, 2]]]
    assert (extractor.model.why_whole is None) == (kind is nn.Sequential)


class Quirky(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.twice, self.never = nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Linear(1, 1)
        self.recurrent, self.dropout, self.last = nn.GRU(4, 6), nn.Dropout(0.9), nn.Linear(6, 2)

    def forward(self, x):
        maps = self.twice(self.twice(self.convolution(x)))
        maps.mul_(3)
        tokens = self.dropout(maps.view(x.shape[0], -1).view(-1, 4, 4)).permute(2, 0, 1)
        return self.last(self.recurrent(tokens)[0][-1])


@pytest.mark.parametrize(
    ("tap", "message"), [("twice", "'twice' is called 2 times"), ("never", "'never' is called never"), ("lats", "last")]
)
def test_a_tap_must_run_exactly_once(tap, message):
    with pytest.raises(LayerlensError, match=message):
        tapped_model(Quirky(), torch.randn(2, 3, 2, 2), [tap])


def test_train_mode_tuple_outputs_and_sequence_first_tensors():
    model, images = Quirky().train(), torch.randn(4, 3, 2, 2)
    before = copy.deepcopy(model.state_dict())
    _, extractor, (pooled, _) = features(model, images, ["recurrent"])
    assert extractor.model.why_whole is None
    assert (model.training, model.last.weight.requires_grad, model.recurrent._forward_hooks) == (True, True, {})
    torch.testing.assert_close(model.state_dict(), before)
    model.recurrent.register_forward_hook(
        lambda _, __, output: torch.testing.assert_close(pooled, output[0].mean(dim=0))
    )
    model.eval()(images)


class TwoExits(nn.Module):
    """Both blocks run before either head."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(1, 5), nn.Linear(5, 1)) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(1, 1) for _ in range(2))

    def forward(self, x):
        states = [x := block(x) for block in self.blocks]
        return [head(state) for head, state in zip(self.heads, states, strict=True)]


def test_exits_cost_their_blocks_and_the_heads_on_the_way():
    tapped = tapped_model(TwoExits(), torch.randn(2, 1))
    costs = Lineup.of(tapped, "own", classifier=True).macs([LinearHead(1, 1)] * 2)
    assert (costs.at_exits().tolist(), costs.plain) == ([11, 22], 21)


class Backwards(TwoExits):
    def forward(self, x):
        return super().forward(x)[::-1]


def test_exits_come_in_order_and_the_deepest_output_is_the_plain_models():
    with pytest.raises(LayerlensError, match="from earliest to last"):
        tapped_model(Backwards(), torch.randn(2, 1))
    assert list_layers(TwoExits(), taps="blocks.0", shape=(1,))["cost"].item() == 10 / 21


@pytest.mark.parametrize("private", [True, False], ids=["as it is", "without oneDNN's reduced precision"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_reduced_precision_stays_close(dtype, private, monkeypatch):
    if not private:
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False, raising=False)
    model, images = timm.create_model("test_resnet").eval(), torch.randn(3, 3, 32, 32)
    full, half = (torch.cat(features(model, images, dtype=each)[2], dim=1) for each in (torch.float32, dtype))
    assert 0 < (half - full).norm() < 0.03 * full.norm()


@pytest.mark.parametrize(
    ("name", "size", "parameters", "published"),
    [
        ("small", 32, 1_419_516, [6.86, 14.35, 26.13, 38.04]),
        ("medium", 32, 2_852_392, [6.86, 14.35, 27.29, 46.56, 67.43, 89.09]),
        ("large", 32, 5_310_564, [6.86, 14.35, 27.29, 48.45, 81.57, 112.64, 152.92, 192.69]),
        ("small", 224, 23_958_440, [339.90, 685.46, 1008.16, 1254.47, 1360.53]),
        ("medium", 224, 56_529_304, [514.66, 1171.18, 1844.52, 2501.40, 2742.06]),
        ("large", 224, 62_314_472, [615.69, 1436.39, 2283.21, 2967.42, 3253.79]),
    ],
)
def test_msdnet_has_the_published_size_and_cost(name, size, parameters, published):
    network = build_network(f"msdnet-{name}", 100 if size == 32 else 1000, size)
    assert sum(weight.numel() for weight in network.parameters()) == parameters
    assert (list_layers(network, shape=(3, size, size))["macs"] / 1e6).tolist() == pytest.approx(published, rel=0.03)


@pytest.mark.parametrize(("name", "exits"), [("msdnet-small", 4), ("vit-small", 6), ("vit-large", 12)])
def test_our_networks_can_stop_after_any_stage(name, exits):
    network, images = with_running_statistics(build_network(name, 10)).eval(), torch.randn(4, 3, 32, 32)
    tapped, extractor, _ = features(network, images)
    staged, heads = extractor.model, list(map(tapped.own_head, range(tapped.probed)))
    assert len(heads) == exits
    with staged.running():
        live, kept, expected = staged.start((images,)), torch.arange(4), network(images)
        for stage, head, logits in zip(staged.stages((images,))[:3], heads, expected, strict=False):
            live = stage.body(*live)
            torch.testing.assert_close(head(stage.branch(*live)), logits[kept], rtol=1e-3, atol=1e-3)
            live, kept = [value - 1 if isinstance(value, int) else value[1:] for value in live], kept[1:]


def test_local_weights(tmp_path):
    weights = timm.create_model("test_resnet", num_classes=7).state_dict()
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{name}": value for name, value in weights.items()}}, tmp_path / "ddp.pt"
    )
    model = load_model("test_resnet", tmp_path / "ddp.pt")
    torch.testing.assert_close(model.module.state_dict(), weights)
    assert model.namings == []
    torch.save({name: value for name, value in weights.items() if name != "bn1.bias"}, tmp_path / "short.pt")
    torch.save({"model": Trap()}, tmp_path / "code.pt")
    for file, message in (
        ("short.pt", r"1 missing \(first: bn1.bias\)"),
        ("code.pt", "state_dict"),
        ("none.pt", "missing"),
    ):
        with pytest.raises(LayerlensError, match=message):
            load_model("test_resnet", tmp_path / file)
