"""Weights as training scripts and the hub's cache store them."""

import zipfile
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from samples import Trap
from torch import nn

from layerlens import LayerlensError
from layerlens.files.weights import load_weights, read_weights, weights_hash, without_wrappers


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(OrderedDict(stem=nn.Linear(3, 4), norm=nn.BatchNorm1d(4), fc=nn.Linear(4, 2)))


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def loaded_hash(file):
    module = network(2)
    load_weights(module, read_weights(file), "It does not fit")
    return weights_hash(module)


WEIGHTS, OTHERS = network(0).state_dict(), network(1).state_dict()
RIGHT = weights_hash(network(0))
OPTIMISER = {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
CHECKPOINTS = {
    "a prefix": prefixed("model.", WEIGHTS),
    "nested wrappers": {"state_dict": prefixed("module.net._orig_mod.", WEIGHTS)},
    "under net": {"net": prefixed("module.", WEIGHTS), "acc": 91.2, "epoch": 3},
    "under any key": {"classifier": WEIGHTS, "optimizer": OPTIMISER, "scaler": {}},
    "under two keys": {"state": {"model": WEIGHTS, "step": 5}},
    "timm": {"state_dict": WEIGHTS, "args": Namespace(lr=0.1), "optimizer": OPTIMISER},
    "numpy scalars": {"model": WEIGHTS, "best": np.float64(0.9), "loss": np.float32(1), "epoch": np.int64(3)},
    "a path among the arguments": {"model": WEIGHTS, "args": Namespace(output=Path("runs"))},
    "lightning with a weighted loss": {
        "state_dict": prefixed("model.", WEIGHTS) | {"criterion.weight": torch.ones(2)},
        "callbacks": {"ModelCheckpoint": {"monitor": "loss", "best_model_score": torch.tensor(0.3)}},
    },
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoints_load_as_they_were_saved(tmp_path, form):
    torch.save(CHECKPOINTS[form], tmp_path / "last.ckpt")
    assert loaded_hash(tmp_path / "last.ckpt") == RIGHT
    assert without_wrappers(read_weights(tmp_path / "last.ckpt")).keys() == WEIGHTS.keys()


def test_a_scalar_that_numpy_1_saved(tmp_path):
    torch.save({"model": WEIGHTS, "best": np.float64(0.9)}, tmp_path / "new.pt")
    with zipfile.ZipFile(tmp_path / "new.pt") as new, zipfile.ZipFile(tmp_path / "old.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    assert loaded_hash(tmp_path / "old.pt") == RIGHT


def test_a_prefix_that_is_the_models_own_stays():
    module = nn.ModuleDict({"net": network(2)})
    load_weights(module, prefixed("model.net.", WEIGHTS), "It does not fit")
    assert weights_hash(module["net"]) == RIGHT


def test_of_two_state_dicts_the_one_that_is_used_is_named(tmp_path, capsys):
    torch.save({"state_dict_ema": OTHERS, "state_dict": WEIGHTS}, tmp_path / "timm.pth.tar")
    assert loaded_hash(tmp_path / "timm.pth.tar") == RIGHT
    message = capsys.readouterr().err
    assert "under `state_dict`" in message
    assert "not those under state_dict_ema" in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"student": WEIGHTS, "teacher": OTHERS}, "several sets of weights: student, teacher"),
        (prefixed("model.", dict(list(WEIGHTS.items())[1:])), r"1 missing \(first: stem.weight\)"),
        (prefixed("model.", WEIGHTS) | {"head.weight": torch.ones(2)}, "unexpected"),
        ({"epoch": 3}, "holds no state dict"),
        ({"model": WEIGHTS, "args": Namespace(hook=Trap())}, "would run code"),
        ({"model": WEIGHTS, "history": np.array([Trap()])}, "would run code"),
    ],
)
def test_loading_is_strict_and_runs_no_code(tmp_path, content, cause):
    torch.save(content, tmp_path / "weights.pt")
    with pytest.raises(LayerlensError, match=cause):
        loaded_hash(tmp_path / "weights.pt")


def test_the_allow_list_of_the_process_is_left_as_it_was(tmp_path):
    torch.save(CHECKPOINTS["timm"], tmp_path / "weights.pt")
    with torch.serialization.safe_globals([Namespace]):
        before = set(torch.serialization.get_safe_globals())
        assert loaded_hash(tmp_path / "weights.pt") == RIGHT
        assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize(("save", "name"), [(save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")])
def test_a_link_into_the_hubs_cache_and_its_target(tmp_path, save, name):
    save(WEIGHTS, tmp_path / "0a1b2c")
    (tmp_path / name).symlink_to(tmp_path / "0a1b2c")
    assert loaded_hash(tmp_path / name) == loaded_hash((tmp_path / name).resolve()) == RIGHT
