import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import layerlens as ll
from layerlens.extract import extract
from layerlens.extract.shards import FeatureCache
from layerlens.training.checkpoints import read_checkpoint

# The second rank kills itself at its fifth batch of 4, if a file named `die` exists.
MODEL = """
import os, signal
from torch import nn
import layerlens.extract.shards

layerlens.extract.shards.SHARD_SECONDS = 0

class Mortal(nn.Module):
    batches = 0

    def forward(self, x):
        Mortal.batches += len(x) == 4
        if Mortal.batches == 5 and os.environ.get("RANK") == "1" and os.path.exists("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        return x

def build():
    layers = [nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(Mortal(), *layers)
"""

# Notes which rank writes which file.
MODEL += """
import pathlib

def noting(self, target, replace=pathlib.Path.replace):
    if self.name.endswith(".tmp"):
        with open("written", "a") as log:
            print(os.environ["RANK"], target.name, file=log)
    return replace(self, target)

if "RANK" in os.environ:
    pathlib.Path.replace = noting
"""

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def torchrun(ranks, line):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    return subprocess.run(
        [*launcher, *line.split()], capture_output=True, text=True, timeout=300, env=os.environ | LOOPBACK
    )


def cached(run):
    return [key for shard in Path(run).glob("features/*/shard-*.npy") for key in np.load(shard)["fingerprint"]]


def test_ranks_give_one_processs_trace_even_after_one_is_killed(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("layerlens.extract.shards.SHARD_SECONDS", 0)
    Path("model.py").write_text(MODEL)
    alone = extract("model.py:build", images, "alone", taps="2,3", batch_size=4, corrupt="noise:1")
    line = f"-m layerlens extract model.py:build {images} -o shared --taps 2,3 --batch-size 4 --corrupt noise:1"
    Path("die").touch()
    assert signal.SIGKILL.name in torchrun(2, line).stderr
    with pytest.raises(ll.LayerlensError, match="unfinished"):
        ll.load("shared")
    assert 16 <= len(cached("shared")) <= 90
    Path("die").unlink()
    assert (restart := torchrun(3, line)).returncode == 0, restart.stderr
    assert sorted(cached("shared")) == sorted(cached("alone"))
    written = set(Path("written").read_text().splitlines())
    assert {"0 heads-0.safetensors", "1 heads-1.safetensors", "0 cal-00000.parquet", "1 test-00000.parquet"} < written
    assert "0 test-00000.parquet" not in written
    for ours, theirs in (
        (ll.load("shared"), alone),
        (ll.load("shared/corrupted/noise-1"), alone.corrupted()["noise-1"]),
    ):
        assert (ours.ids.tolist(), ours.split.tolist()) == (theirs.ids.tolist(), theirs.split.tolist())
        np.testing.assert_allclose(ours.readings().confidence, theirs.readings().confidence, atol=0.01)


def test_two_ranks_train_one_network(images, tmp_path):
    line = f"-m layerlens train vit-small {images} -o {tmp_path}/net --epochs 3 --batch-size 16 --precision float32"
    assert (result := torchrun(2, line)).returncode == 0, result.stderr
    last = pd.DataFrame(read_checkpoint(tmp_path / "net").history).query("epoch == 3")["test_error"].to_numpy()
    assert last.max() < 0.3
    assert (extract(tmp_path / "net", images, tmp_path / "run").readings().label_rank > 0).mean(
        axis=1
    ) == pytest.approx(last)


LOADERS = """
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from layerlens.extract import extract

class Augmented(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return index % 2 + torch.randn(4) / 10, index % 2

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
torch.manual_seed(torch.distributed.get_rank())
extract(model, DataLoader(Augmented(), 16, sampler=DistributedSampler(Augmented())), "run")
"""


def test_ranks_share_a_loader_with_a_distributed_sampler_and_random_augmentation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text(LOADERS)
    assert (result := torchrun(2, "job.py")).returncode == 0, result.stderr
    trace = ll.load("run")
    assert (len(trace), len(cached("run"))) == (60, 200)
    assert trace.readings().prediction[-1].tolist() == trace.labels.tolist() == (trace.ids % 2).tolist()


def test_features_that_are_not_cached_are_never_another_samples(tmp_path):
    cache = FeatureCache(tmp_path, ["layer"], [2], np.float32)
    with cache.appending(torch.device("cpu")) as writer:
        writer.add(torch.eye(2), np.array([5, 9]), np.arange(2))
    cache.index()
    assert cache.read(0, np.array([9])).tolist() == [[0, 1]]
    with pytest.raises(ll.LayerlensError, match="lacks"):
        cache.read(0, np.array([7]))
