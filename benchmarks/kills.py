"""Kills `extract`, `import` and `train` at random moments, runs each again, and compares with an uninterrupted run.

    python benchmarks/kills.py DATA [KILLS_PER_JOB]

DATA is small images with `train` and `test`, such as CIFAR-10. A moment lies between a job's first file and its end.
"""

import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import inputs
import numpy as np

import layerlens as ll
from layerlens.files.access import digest
from layerlens.models.adapters import load_model
from layerlens.training.checkpoints import read_checkpoint


def started(line, folder):
    """The process, once it has made its first file."""
    command = [sys.executable, "-m", "layerlens", *line, "-o", folder / "out"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while not folder.exists() and process.poll() is None:
        time.sleep(0.005)
    return process


def finish(process):
    errors = process.communicate()[1].decode()
    assert process.returncode == 0, f"Exit status {process.returncode}: {errors}"


def result(folder):
    """A hash of the content, and the names of the files. The feature cache's shards end where the clock put them."""
    names = sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if not file.match("shard-*.npy"))
    if (out := folder / "out").is_dir():
        return ll.load(out).id, [trace.id for trace in ll.load(out).corrupted().values()], names
    checkpoint = read_checkpoint(out)
    weights = (tensor.numpy() for _, tensor in sorted(checkpoint.weights.items()))
    return digest([row | {"seconds": 0} for row in checkpoint.history], *weights), names


def state(out):
    try:
        ll.load(out) if out.is_dir() else load_model(out)
    except ll.LayerlensError as error:
        return "refused as unfinished" if "is unfinished" in str(error) else "not there yet"
    return "opens"


def trials(line, scratch, kills, random):
    process, began = started(line, scratch / "whole"), time.monotonic()
    finish(process)
    seconds, expected, done, unsaved = time.monotonic() - began, result(scratch / "whole"), 0, []
    for attempt in count():
        process, moment = started(line, folder := scratch / str(attempt)), random.uniform(0, seconds)
        time.sleep(moment)
        process.kill()
        killed = time.time()
        if process.wait() == 0:
            continue
        unsaved.append(killed - max(file.stat().st_mtime for file in (folder, *folder.rglob("*"))))
        between = state(folder / "out")
        finish(started(line, folder))
        assert result(folder) == expected, (result(folder), expected)
        print(f"{line[0]}: killed at {moment:.1f} s of {seconds:.1f}, {between}, then the same.", flush=True)
        if (done := done + 1) == kills:
            break
    print(f"{line[0]}: {kills} of {kills}. At most {max(unsaved):.1f} s had passed since a write.")


def main(data, kills="10"):
    random = np.random.default_rng()
    with tempfile.TemporaryDirectory() as name:
        inputs.on_disk(name, 12, 8000, 1000, 0)
        for line in (
            ["extract", "resnet18.tv_in1k", data, "--limit", "400", "--corrupt", "blur:1"],
            ["extract", "resnet18.tv_in1k", data, "--limit", "400", "--probe", "strong"],
            ["import", f"{name}/logits.npy", "--labels", f"{name}/labels.npy"],
            ["train", "msdnet-small", data, "--limit", "3000", "--epochs", "2"],
        ):
            with tempfile.TemporaryDirectory() as scratch:
                trials(line, Path(scratch), int(kills), random)


if __name__ == "__main__":
    main(*sys.argv[1:])
