"""Whole `layerlens` processes, from start-up to the last file."""

import tempfile
from pathlib import Path

import inputs
import numpy as np
import pandas as pd
import peers
from measure import best_of, command, report


def imported(folder, shape, seed):
    inputs.on_disk(folder, *shape, seed)
    seconds, peak = command("import", folder / "logits.npy", "--labels", folder / "labels.npy", "-o", folder / "run")
    print(f"import, {' x '.join(f'{size:,}' for size in shape)}: {seconds:.2f} s, {peak:.2f} GB", flush=True)
    return folder / "run"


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


def analyze(shape, seed, with_peers=True):
    with tempfile.TemporaryDirectory() as name:
        run = imported(folder := Path(name), shape, seed)
        if not with_peers:
            (folder / "logits.npy").unlink()
        limit = ("one read", best_of(lambda: read_once(run), 0)[1])
        timed = {text: command(*text.split(), run) for text in ("analyze --only calibration", "analyze")}
        whole, halves = peer_seconds(folder, pd.read_parquet(run / "tables/layers.parquet")) if with_peers else (0, 0)
        for text, (seconds, peak) in timed.items():
            if with_peers:
                report(f"{text}, {peak:.2f} GB", seconds, {"scikit-learn and torchmetrics": whole}, limit)
                print(f"  With the peers on the cal and test halves only ({halves:.4g} s): {halves / seconds:.1f}x")
            else:
                print(f"{text}: {seconds:.1f} s, {peak:.2f} GB. Limit: {limit[0]} {limit[1]:.2f} s.")


def everyday(seed):
    print(f"--help: {min(command('--help')[0] for _ in range(5)):.2f} s")
    with tempfile.TemporaryDirectory() as name:
        run = imported(Path(name), (12, 10_000, 10), seed)
        for line in (
            ("analyze", run),
            ("plan", run, "--max-drop", 0.02),
            ("figures", run),
            ("demo", "-o", f"{name}/demo"),
        ):
            print("{}: {:.2f} s, {:.2f} GB".format(line[0], *command(*line)), flush=True)
