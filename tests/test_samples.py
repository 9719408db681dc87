"""Which samples deserve a look: the scores, the folds, the previews and the files."""

import io
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from samples import synthetic_logits, write_images
from scipy.special import log_softmax
from sklearn.metrics import average_precision_score
from torch import nn

import layerlens as ll
from layerlens.cli.samples import samples as command
from layerlens.data.locate import open_data
from layerlens.data.previews import preview_finder
from layerlens.extract import extract
from layerlens.extract.extractor import Extractor
from layerlens.extract.previews import with_previews
from layerlens.tables.samples import examples, ranking, samples
from layerlens.tables.suspects import suspects


def planted(kind, count=3000):
    logits, truth = synthetic_logits(6, count)
    random = np.random.default_rng(1)
    shift = random.integers(1, 7, count) if kind == "uniform" else 1
    return logits, truth, np.where(random.random(count) < 0.1, (truth + shift) % 7, truth)


@pytest.mark.parametrize("kind", ["uniform", "similar"])
def test_planted_errors_come_first_with_their_true_class(kind):
    logits, truth, labels = planted(kind)
    table = suspects(ll.Trace.from_logits(logits, labels))
    assert table["score"].is_monotonic_decreasing
    rows, is_planted = table["sample_id"].to_numpy(), labels != truth
    last_layer = average_precision_score(is_planted, -log_softmax(logits[-1], axis=1)[np.arange(3000), labels])
    assert average_precision_score(is_planted[rows], table["score"]) > last_layer + (0.03 if kind == "similar" else 0)
    assert (table["suggested"].astype(int) == truth[rows])[:100].mean() > 0.85


def test_the_scores_equal_their_literal_forms():
    logits, _, labels = planted("uniform", 500)
    labels[:5] = -1
    table = ranking(ll.Trace.from_logits(logits, labels), "hard").sort_values("sample_id")
    logs, answers = log_softmax(logits.astype(float), axis=2), logits.argmax(axis=2)
    weights = np.exp((answers[3:, 5:] == labels[5:]).mean(axis=1) / 0.02)
    for row in range(5, 500):
        own, label, sample = logs[:, row], labels[row], table.iloc[row]
        evidence = np.delete(own, label, axis=1).max(axis=1) / 4 - own[:, label]
        assert sample["suspect"] == pytest.approx(np.average(evidence[3:], weights=weights), abs=0.01)
        confidence = np.exp(own.max(axis=1))
        assert sample["hard"] == pytest.approx(1 - confidence[answers[:, row] == answers[-1, row]].sum() / 6, abs=1e-5)
        assert sample["unsure"] == pytest.approx(1 - confidence[-1], abs=1e-5)
        assert sample["wrong"] == pytest.approx(confidence[-1] * (answers[-1, row] != label), abs=1e-5)
    assert table[["label", "suspect", "wrong"]][:5].isna().all(axis=None)


def test_ranking_without_labels_logits_or_mistakes(tmp_path):
    logits, truth, labels = planted("uniform", 600)
    bare = ll.Trace.from_logits(logits)
    assert ranking(bare).attrs["sort"] == "unsure"
    assert len(samples(bare)) >= 24
    with pytest.raises(ll.LayerlensError, match="Sort by `hard` or `unsure`"):
        ranking(bare, "wrong")
    readings = bare.readings()
    top = suspects(ll.Trace.from_predictions(readings.prediction, readings.confidence, labels))["sample_id"][:20]
    assert (labels != truth)[top].mean() > 0.8
    perfect = ll.Trace.from_logits(np.eye(7)[truth], truth, probabilities=True).save(tmp_path / "run")
    assert np.isfinite(suspects(perfect)["score"]).all()
    for name in ("none.csv", "none.html", "none.parquet", None):
        command(perfect.path, "wrong", name and tmp_path / name)
    assert pd.read_csv(tmp_path / "none.csv").empty


def test_users_text_stays_text_and_their_files_stay(tmp_path, capsys):
    logits, labels = synthetic_logits(3, 40, 3)
    nasty = ["=1+1", "<script>x</script>", "-1", "@a\x1b[2J"]
    metadata = {"=note": nasty * 10, "label": np.arange(40), "text": nasty * 10}
    ids = [f"+{row}x" for row in range(40)]
    run = ll.Trace.from_logits(logits, labels, classes=nasty[:3], ids=ids, metadata=metadata).save(tmp_path / "r").path
    for suffix in ("csv", "html", "parquet"):
        command(run, output=tmp_path / f"a.{suffix}")
    command(run, top=40)
    assert "\x1b" not in capsys.readouterr().out
    table, exact = pd.read_csv(tmp_path / "a.csv", dtype=str), pd.read_parquet(tmp_path / "a.parquet")
    assert set(table["'=note"]) == set(table["text"]) == {"'=1+1", nasty[1], "-1", "'@a\x1b[2J"}
    assert table["sample_id"].tolist() == ("'" + exact["sample_id"]).tolist()
    assert [f"+{row}x" for row in exact["metadata.label"]] == exact["sample_id"].tolist()
    page = (tmp_path / "a.html").read_text()
    assert (page.count("<li>"), "<script" in page, "&lt;script&gt;" in page) == (40, False, True)
    for name, message in (("a.csv", "exists"), ("a.xlsx", "format")):
        with pytest.raises(ll.LayerlensError, match=message):
            command(run, output=tmp_path / name)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.fixture(scope="module")
def mislabelled(tmp_path_factory):
    """Training and test folders with the same file names, and their run. In each, one red picture is a `dog`."""
    folder = tmp_path_factory.mktemp("mislabelled")
    for seed, (split, count) in enumerate({"train": 40, "test": 150}.items()):
        write_images(folder / split, ["cat", "dog", "eel"], count, np.random.default_rng(seed), 8)
        Image.new("RGB", (8, 8), (170 + seed, 85, 85)).save(folder / split / "dog" / "0.png")
    return folder, extract(network(), folder / "train", folder / "run", test=folder / "test", folds=3)


def test_folds_rank_the_training_samples_and_show_their_own_pictures(mislabelled):
    _, trace = mislabelled
    assert (len(trace), set(trace.split)) == (450, {"cal", "test"})
    assert (suspects(trace)["split"] == "train").sum() == 120
    found = ranking(trace, top=2, paths=True).sort_values("split")
    assert found[["sample_id", "label", "suggested"]].to_numpy().tolist() == [["dog/0.png", "dog", "cat"]] * 2
    assert [Image.open(io.BytesIO(png)).getpixel((0, 0))[0] for png in found["png"]] == [171, 170]


def test_folds_never_judge_a_sample_by_a_probe_that_saw_it(tmp_path):
    random = np.random.default_rng(0)
    noise, labels = torch.tensor(random.normal(size=(100, 200))).float(), torch.tensor(random.integers(2, size=100))
    batches = [(noise, labels)] * 2
    model = nn.Sequential(nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 7))
    folded = extract(model, batches, tmp_path, folds=4).out_of_fold()
    assert len(folded) == 140
    assert (folded.readings().label_rank == 0).mean() < 0.65


def test_every_sample_that_is_shown_has_a_preview(mislabelled):
    _, trace = mislabelled
    assert len(trace.thumbnails()) < len(trace)
    assert samples(trace)["png"].map(len).all()
    for sort in ("suspect", "hard", "unsure", "wrong"):
        assert ranking(trace, sort, top=100, paths=True)["png"].map(len).all()
    longer = ll.Trace.from_logits(*synthetic_logits())
    longer = replace(longer, thumbnails=lambda: dict.fromkeys(range(0, 600, 7), b"png"))
    shown = examples(longer).query("kind != 'random'")
    assert shown.groupby(["kind", "sample_id"])["png"].first().eq(b"png").all()
    last = shown[shown["layer"] == 4]
    assert last["final_class"].tolist() == longer.readings().prediction[-1, last["sample_id"]].astype(str).tolist()


def test_a_run_keeps_the_start_of_its_worst_texts(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(f"{row} " + "x" * 600 for row in range(600)))
    source, _ = open_data(tmp_path / "a.txt", text=[])
    trace = with_previews(ll.Trace.from_logits(*synthetic_logits(), ids=source.ids), [source]).save(tmp_path / "run")
    assert 100 < len(trace.excerpts()) <= 409
    for shown in (samples(trace), examples(trace).query("kind != 'random' and layer == 0")):
        expected = [(name.partition("#")[2] + " " + "x" * 600)[:500] + "…" for name in shown["sample_id"]]
        assert shown["text"].tolist() == expected


def test_data_supplies_the_other_pictures_without_torch(mislabelled, tmp_path):
    folder, trace = mislabelled
    code = (
        "import sys; from pathlib import Path; from layerlens.cli.samples import samples;"
        "run, page, *data = sys.argv[1:];"
        "samples(Path(run), output=Path(page), top=999, data=data); assert 'torch' not in sys.modules"
    )
    arguments = [trace.path, tmp_path / "a.html", folder / "train", folder / "test"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert len(set(re.findall(r"base64,([^\"]+)", (tmp_path / "a.html").read_text()))) == 570
    # These files have the names of the held-out samples, and other content.
    assert not preview_finder(trace, [str(folder / "train")])(trace, np.arange(len(trace)))


def test_folds_come_from_the_cache_and_previews_can_be_withdrawn(images, tmp_path, monkeypatch):
    first = extract(network(), images, tmp_path)
    ll.tables.analyze(tmp_path, only="decisions")
    monkeypatch.setattr(Extractor, "__call__", lambda *_: pytest.fail("the model ran again"))
    with pytest.raises(ll.LayerlensError, match="at least 2"):
        extract(network(), images, tmp_path, folds=1)
    trace = extract(network(), images, tmp_path, folds=2)
    assert (trace.id, len(trace.out_of_fold())) == (first.id, 90)
    assert {"decisions", "samples"} & {file.stem for file in tmp_path.glob("tables/*")} == {"decisions"}
    extract(network(), images, tmp_path, previews=False)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"PNG\r\n" in file.read_bytes()]
    assert not list(tmp_path.rglob("thumbnails.parquet"))
