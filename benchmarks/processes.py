"""Whole `layerlens` processes, from start-up to the last file, and the same work from Python."""

import os
import tempfile
from functools import partial
from pathlib import Path

import inputs
import numpy as np
import pandas as pd
import peers
import torch
from measure import best_of, command, report
from safetensors.torch import load_file, save_file

import layerlens as ll
from layerlens.importers import read_trace

QUICK = "analyze --only calibration"


def imported(folder, shape, seed):
    inputs.on_disk(folder, *shape, seed)
    os.sync()
    seconds, peak = command("import", folder / "logits.npy", "--labels", folder / "labels.npy", "-o", folder / "run")
    print(f"import, {' x '.join(f'{size:,}' for size in shape)}: {seconds:.2f} s, {peak:.2f} GB", flush=True)
    return folder / "run", seconds


def read_once(run):
    buffer = bytearray(1 << 23)
    for part in run.glob("logits/*.parquet"):
        with part.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def peer_seconds(folder, layers):
    """On arrays in memory: on all samples, and on the halves that `analyze` fits and reports on."""
    logits, labels = np.load(folder / "logits.npy", mmap_mode="r"), np.load(folder / "labels.npy")
    cal = pd.read_parquet(folder / "run/samples.parquet")["split"].eq("cal").to_numpy()
    whole = halves = 0
    for row in layers.itertuples():
        z = np.array(logits[row.layer])
        whole += best_of(lambda z=z: (peers.sklearn_temperature(z, labels), peers.torchmetrics_ece(z, labels)), 0)[1]
        fit, test = (z[cal], labels[cal]), (z[~cal], labels[~cal])
        answers, seconds = best_of(lambda a=fit, b=test: (peers.sklearn_temperature(*a), peers.torchmetrics_ece(*b)), 0)
        np.testing.assert_allclose(answers, (row.temperature, row.ece), rtol=0.01, atol=1e-3)
        halves += seconds
    return whole, halves


def analyze(shape, seed):
    with tempfile.TemporaryDirectory() as name:
        run = imported(folder := Path(name), shape, seed)[0]
        # The kernel is still writing the run to disk.
        timed = {f"{QUICK}, straight after the import": command(*QUICK.split(), run)[0]}
        os.sync()
        limit = "one read", best_of(lambda: read_once(run), 0)[1]
        for only, text in (("calibration", QUICK), (None, "analyze")):
            seconds, peak = command(*text.split(), run)
            timed[f"{text}, {peak:.2f} GB"] = seconds
            timed[f"{text}, from Python"] = best_of(lambda only=only: ll.tables.analyze(run, only=only), 0)[1]
        whole, halves = peer_seconds(folder, pd.read_parquet(run / "tables/layers.parquet"))
        for text, seconds in timed.items():
            report(text, seconds, {"the peers on the same halves": halves, "on all samples": whole}, limit)


def scale(seed):
    """Each command at one size, and at ten times the samples."""
    measured = []
    for samples in (50_000, 500_000):
        with tempfile.TemporaryDirectory() as name:
            run, seconds = imported(Path(name), (12, samples, 1000), seed)
            Path(name, "logits.npy").unlink()
            os.sync()
            measured.append({"import": seconds, "one read": best_of(lambda run=run: read_once(run), 0)[1]})
            for text in (QUICK, "analyze"):
                measured[-1][text], peak = command(*text.split(), run)
                print(f"{text}: {measured[-1][text]:.2f} s, {peak:.2f} GB", flush=True)
    for text, seconds in measured[1].items():
        print(f"{text}: {measured[0][text]:.2f} s, then {seconds:.2f} s: {seconds / measured[0][text]:.1f}x")


def import_forms(seed):
    """Memory should not follow the size of the logits. The peer only loads the file."""
    for samples in (5000, 20_000):
        logits, labels = inputs.in_memory(12, samples, 1000, seed)
        tensors = {"logits": torch.from_numpy(logits), "labels": torch.from_numpy(labels)}
        long = pd.DataFrame({"id": np.tile(np.arange(samples), 12), "layer": np.repeat(np.arange(12), samples)})
        long = long.assign(label=np.tile(labels, 12), logits=list(logits.reshape(-1, 1000)))
        wide = pd.DataFrame(logits[-1]).add_prefix("logit_").assign(label=labels)
        forms = {
            "npz": (partial(np.savez, logits=logits, labels=labels), lambda file: dict(np.load(file))),
            "pt": (partial(torch.save, tensors), torch.load),
            "safetensors": (partial(save_file, tensors), lambda file: load_file(file)["logits"].clone()),
            "parquet": (long.sample(frac=1).to_parquet, pd.read_parquet),
            "csv": (wide.to_csv, pd.read_csv),
        }
        for suffix, (write, load) in forms.items():
            with tempfile.TemporaryDirectory() as name:
                write(file := Path(name, f"cached.{suffix}"))
                seconds, peak = command("import", file, "-o", Path(name, "run"))
                size, loading = file.stat().st_size / 1e9, best_of(partial(load, file), 0)[1]
                print(
                    f"import, {size:.2f} GB of {suffix}: {seconds:.2f} s, {peak:.2f} GB. Loading it: {loading:.2f} s."
                )


def everyday(seed):
    print(f"--help: {min(command('--help')[0] for _ in range(5)):.2f} s")
    with tempfile.TemporaryDirectory() as name:
        run = imported(Path(name), (12, 10_000, 10), seed)[0]
        for line in (
            ("analyze", run),
            ("plan", run, "--max-drop", 0.02),
            ("figures", run),
            ("demo", "-o", f"{name}/demo"),
        ):
            print("{}: {:.2f} s, {:.2f} GB".format(line[0], *command(*line)), flush=True)
        for text, call in {
            "import": lambda: read_trace(f"{name}/logits.npy", labels=f"{name}/labels.npy").save(run),
            "analyze": lambda: ll.tables.analyze(run),
            "plan": lambda: ll.plan(ll.load(run), max_drop=0.02),
            "figures": lambda: ll.figures.regenerate(run),
        }.items():
            print(f"{text}, from Python: {best_of(call)[1]:.2f} s", flush=True)
