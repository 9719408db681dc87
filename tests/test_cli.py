import io
import json
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from samples import synthetic_logits

import layerlens as ll
from layerlens.cli import main
from layerlens.figures import writing
from layerlens.figures.catalogue import Catalogue

MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def nothing():
    return 3
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    for seed in range(2):
        logits, labels = synthetic_logits(seed=seed)
        np.savez(f"{seed}.npz", logits=logits, labels=labels, cost=[1, 2, 3, 4, 5])

    def call(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["layerlens", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        assert bool(stopped.value.code) == fails, stopped.value.code
        return stopped.value.code if fails else capsys.readouterr().out

    return call


def test_demo(demo):
    folder, printed = demo
    assert re.findall(r"^\d\. .*|^Next$", printed, re.MULTILINE) == [
        "1. Is my model calibrated?",
        "2. Where does it decide?",
        "3. What would exiting early save?",
        "4. Which classes and samples need a look?",
        "Next",
    ]
    assert f"{folder / 'figures/report.html'}\nNext, for your own model: layerlens extract " in printed
    assert "layerlens bench" not in printed
    assert pd.read_parquet(folder / "tables/layers.parquet")["accuracy"].iloc[-1] > 0.9
    assert (folder / "figures/reliability.png").exists()


def test_results_by_a_column_and_a_report_without_it(run, tmp_path):
    logits, labels = synthetic_logits()
    metadata = pd.DataFrame({"site": np.where(labels < 3, "Aberdeen", "Zürich")})
    ll.Trace.from_logits(logits, labels, metadata=metadata).save("out")
    assert "By site, the share that never settles" in " ".join(run("analyze out --only decisions --by site").split())
    assert "It has: class, prediction, site" in run("analyze out --by sight", fails=True)
    for option, is_shown in (("", True), ("--no-samples", False)):
        with mock.patch.object(writing, "SHEETS", Catalogue()):
            run(f"figures out {option}")
        assert ("Aberdeen" in (tmp_path / "out/figures/report.html").read_text()) == is_shown


def test_a_name_that_the_terminal_lacks_is_spelt_out(run, monkeypatch):
    ll.Trace.from_logits(*synthetic_logits(classes=2), classes=["猫", "犬"]).save("out")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    run("samples out")
    assert rb"\u732b" in terminal.buffer.getvalue()


def test_a_users_own_model(run, images):
    assert "read as grey" in run(f"extract model.py:build {images} -o grey --image-size 32 --mean 0.5", fails=True)
    assert "6 x 30 x 30" in run("layers model.py:build --shape 3,32,32 --taps 1,2")
    assert "2 layers, 3 classes, 10 test samples" in run(
        f"extract model.py:build {images} -o out --taps 1,2 --limit 20"
    )


def test_from_extraction_to_a_faster_model(run, images, tmp_path):
    run(f"extract model.py:build {images} -o out --taps 1,2 --probe strong")
    assert "highest that can" in run("plan out --accuracy 0.999", fails=True)
    assert "With 95% confidence, accuracy is at least 50%" in run("plan out --accuracy 0.5")
    assert "only run when you name it" in run(f"predict out {images} -o new.parquet", fails=True)
    run(f"predict out {images / 'test' / 'dog'} -o new.parquet --model model.py:build")
    predicted = pd.read_parquet("new.parquet")
    assert list(predicted)[:5] == ["sample_id", "prediction", "class", "confidence", "layer"]
    assert predicted["class"].mode().item() == "dog"
    assert "name it new.parquet" in run(f"predict out {images} -o new.csv", fails=True)
    assert "exists" in run(f"predict out {images} -o new.parquet", fails=True)
    measured = json.loads(run(f"bench out {images} --model model.py:build --json --batch-size 8"))
    assert measured["accuracy"] == pytest.approx(pd.read_parquet("out/tables/certified.parquet")["accuracy"].item())
    assert {"speedup", "predicted_speedup", "full_accuracy", "latency_p95_ms"} < set(measured)
    assert "full model" in run(f"bench out {images} --model model.py:build --policy confidence --threshold 0.9")
    run("analyze out")
    assert pd.read_parquet("out/tables/latency.parquet")["policy"].tolist() == ["certified", "confidence"]


def test_several_runs_and_their_sets(run, tmp_path):
    for seed in range(2):
        run(f"import {seed}.npz -o runs/net-{seed}")
    assert "Pareto front" in run("analyze runs/net-0 runs/net-1 --only calibration")
    np.savez("fewer.npz", **dict(zip(("logits", "labels"), synthetic_logits(samples=300), strict=True)))
    run("import fewer.npz -o elsewhere/fewer")
    assert "different samples" in run("analyze elsewhere/fewer runs/net-0 --only calibration")
    assert pd.read_parquet("runs/comparison/tables/compare_layers.parquet")["runs"].tolist() == [2] * 5
    compared = Catalogue({name: sheet for name, sheet in writing.SHEETS.items() if name == "error_against_macs"})
    with mock.patch.object(writing, "SHEETS", compared):
        run("figures runs/comparison runs/net-1 runs/net-0 -o pictures --format png")
    assert "<dd>net-1, net-0</dd>" in (tmp_path / "pictures/comparison/report.html").read_text()
    assert (tmp_path / "pictures/comparison/error_against_macs.png").exists()
    run("analyze runs/net-0 --on product --product-weights 1 --only policies")
    assert "pcee" in set(pd.read_parquet("runs/net-0/tables/product/policies.parquet")["policy"])
    assert "Sample 17, truly" in run("sets runs/net-0 17")
    run("sets runs/net-0 -o sets.parquet --method raps")
    assert len(pd.read_parquet("sets.parquet")) == 5 * 300


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("analyze nowhere", "no run at nowhere"),
        ("import model.py -o out", "numpy.savez"),
        ("import 0.npz -o model.py", "Cannot write model.py"),
        ("layers resnet5o", "resnet5o is not a timm model"),
        ("layers model.py", "no function"),
        ("layers model.py:nothing", "returned int"),
        ("layers model.py:build", "--shape"),
        ("extract model.py:build nowhere -o out", "no data at nowhere"),
        ("extract model.py:build . -o out", "no images"),
        ("extract model.py:build 0.npz -o out", "Cannot read 0.npz"),
        ("extract 0.npz {images} -o out", "not a whole checkpoint"),
        ("extract model.py:build {images} -o out --probe deep", "Unknown probe 'deep'"),
        ("extract model.py:build {images} -o out --device tpu", "'tpu'"),
        ("extract model.py:build {images} -o out --limit 1", "check --limit"),
        ("train resnet {images} -o out", "msdnet-small"),
        ("train vit-small {images} -o out --epochs 0", "--epochs must be above 0"),
    ],
)
def test_a_mistake_gets_one_message(run, images, line, message):
    error = run(line.format(images=images), fails=True)
    assert message in error
    assert "\n" not in error


@pytest.mark.parametrize(
    ("line", "unwanted"),
    [
        ("--help", "numpy torch"),
        ("analyze out", "torch matplotlib"),
        ("figures out --format png", "torch"),
        ("plan out --budget 0.5", "torch matplotlib"),
    ],
)
def test_heavy_libraries_load_only_where_they_are_needed(run, line, unwanted):
    run("import 0.npz -o out")
    if line.startswith("figures"):
        run("analyze out --only anytime")
    command = [sys.executable, "-X", "importtime", "-m", "layerlens", *line.split()]
    imported = {
        row.rpartition("|")[2].strip()
        for row in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "typer" in imported
    assert not imported & set(unwanted.split())
