"""Damaged files, interruptions and missing services. Each gives the right result, or an error that names its cause."""

import shutil
import threading

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from samples import synthetic_logits, write_images
from test_extract import convnet
from torch import nn

import layerlens as ll
from layerlens.extract import extract, head_fitting
from layerlens.importers import read_trace
from layerlens.trace import persistence
from layerlens.trace.folder.runs import exclusive
from layerlens.training import train
from layerlens.training.checkpoints import read_checkpoint


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


@pytest.fixture(scope="module")
def extracted(images, tmp_path_factory):
    trace = extract(convnet(), images, tmp_path_factory.mktemp("run"))
    ll.plan(trace, accuracy=0.5).save(trace.path)
    return trace.path


@pytest.fixture
def run(extracted, tmp_path):
    return shutil.copytree(extracted, tmp_path / "run")


def everything_in(run):
    trace, model = ll.load(run), ll.runtime.load(run, "laplace", threshold=0.5, model=convnet())
    stored = [
        trace.ids,
        trace.split,
        trace.labels,
        trace.logits(),
        *trace.readings(),
        *vars(trace.posterior()).values(),
    ]
    described = [
        trace.classes,
        trace.costs,
        trace.times,
        trace.provenance,
        trace.thumbnails(),
        ll.Policy.load(run),
        model.description,
    ]
    return [
        array.tolist() for array in (*stored, *model._cascade.whiteners, *nn.ModuleList(model.parts.heads).parameters())
    ], described


@pytest.mark.parametrize(
    "name",
    [
        "manifest.json",
        "policy.json",
        "samples.parquet",
        "thumbnails.parquet",
        "laplace.safetensors",
        "logits/cal-00000.parquet",
        "predictions/part-00000.parquet",
        "heads/description.json",
        "heads/linear.safetensors",
        "heads/linear-laplace.safetensors",
    ],
)
def test_no_flipped_bit_goes_unnoticed(run, name):
    file, expected, refused = run / name, everything_in(run), []
    content, random = file.read_bytes(), np.random.default_rng(0)
    # Half of them near the ends, where the formats keep their headers and footers.
    count = 20
    for bit in (*random.integers(8 * len(content), size=count), *random.integers(-8000, 800, count)):
        file.write_bytes(flipped(content, bit % (8 * len(content))))
        try:
            assert everything_in(run) == expected, bit
        except ll.LayerlensError as error:
            refused.append(str(error))
    assert len(refused) > count / 2
    assert [message for message in refused if name not in message] == []


def test_overwrite_mends_a_damaged_run(run, images):
    expected = ll.load(run).logits()
    for pattern in ("manifest.json", "heads/linear.safetensors", "features/*/shard-*", "logits/cal-*"):
        file = next(run.glob(pattern))
        file.write_bytes(flipped(content := file.read_bytes(), 4 * len(content)))
    np.testing.assert_array_equal(extract(convnet(), images, run, overwrite=True).logits(), expected)


def test_a_damaged_checkpoint_is_named(images, tmp_path):
    train("vit-small", images, path := tmp_path / "net", epochs=1, limit=8)
    path.write_bytes(flipped(content := path.read_bytes(), 4 * len(content)))
    with pytest.raises(ll.LayerlensError, match="net is damaged"):
        read_checkpoint(path)


@pytest.mark.parametrize("job", ["npz", "csv", "extract", "train"])
def test_a_write_that_the_system_refuses_names_its_cause_and_can_be_done_again(tmp_path, job):
    resource, (logits, labels), out = pytest.importorskip("resource"), synthetic_logits(), tmp_path / "out"
    np.savez_compressed(tmp_path / "a.npz", logits=logits, labels=labels)
    pd.DataFrame(logits[0]).add_prefix("logit_").assign(label=labels).to_csv(tmp_path / "a.csv")
    write_images(tmp_path / "images", ["cat", "dog"], 6, np.random.default_rng(0))
    model, features = torch.nn.Sequential(torch.nn.Linear(4, 64)), [(torch.randn(600, 4), torch.from_numpy(labels))]
    run = {
        "extract": lambda: extract(model, features, out, taps="0"),
        "train": lambda: train("vit-small", tmp_path / "images", out, epochs=1),
    }.get(job, lambda: read_trace(tmp_path / f"a.{job}").save(out))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, before[1]))
    try:
        with pytest.raises(ll.LayerlensError, match=r"Cannot write .*File too large"):
            run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert len(run())
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_second_trainer_is_refused(images, tmp_path):
    with exclusive(tmp_path / ".net.lock", tmp_path), pytest.raises(ll.LayerlensError, match="Another process"):
        train("vit-small", images, tmp_path / "net")


def interrupting(monkeypatch, module, name, at):
    """Counts the calls of a function, and interrupts the one numbered `at`."""
    calls, function = [], getattr(module, name)

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == at:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(module, name, counted)
    return calls


@pytest.mark.parametrize("changes", [False, True])
def test_an_import_goes_on_from_its_last_part_unless_the_file_has_changed(tmp_path, monkeypatch, changes):
    monkeypatch.setenv("LAYERLENS_THREADS", "1")
    monkeypatch.setattr("layerlens.trace.folder.logits.BLOCK_SAMPLES", 100)
    monkeypatch.setattr("layerlens.trace.folder.logits.BLOCKS_PER_PART", 1)
    (logits, labels), file = synthetic_logits(), tmp_path / "a.npz"
    np.savez(file, logits=logits, labels=labels)
    writes = interrupting(monkeypatch, persistence, "write_logits", at=5)
    with pytest.raises(KeyboardInterrupt):
        read_trace(file).save(tmp_path / "run")
    if changes:
        np.savez(file, logits=(logits := logits + 1), labels=labels)
    resumed = read_trace(file).save(tmp_path / "run")
    assert len(writes) == (11 if changes else 7)
    assert resumed.id == ll.Trace.from_logits(logits, labels).save(tmp_path / "whole").id
    assert not list(tmp_path.glob("run/.staging"))


def test_an_extraction_keeps_the_heads_that_it_has_fitted(extracted, images, tmp_path, monkeypatch):
    fitted = interrupting(monkeypatch, head_fitting, "fit_head", at=2)
    with pytest.raises(KeyboardInterrupt):
        extract(convnet(), images, tmp_path)
    with pytest.raises(ll.LayerlensError, match="other command"):
        ll.load(extracted).save(tmp_path)
    assert extract(convnet(), images, tmp_path).id == ll.load(extracted).id
    assert [position for *_, position in fitted] == [0, 1, 1]


def test_an_earlier_trace_is_not_taken_for_the_result_of_an_interrupted_job(run, extracted, images, monkeypatch):
    interrupting(monkeypatch, head_fitting, "fit_head", at=1)
    with pytest.raises(KeyboardInterrupt):
        extract(convnet(), images, run, probe="paper")
    with pytest.raises(ll.LayerlensError, match="other seed"):
        extract(convnet(), images, run, seed=1)
    with pytest.raises(ll.LayerlensError, match="unfinished"):
        ll.load(run)
    extract(convnet(), images, run)
    assert ll.load(run).id == ll.load(extracted).id


def test_no_worker_parses_a_shards_header(images, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERLENS_THREADS", "2")
    threads, load = set(), np.load
    monkeypatch.setattr(
        np, "load", lambda *args, **options: threads.add(threading.get_ident()) or load(*args, **options)
    )
    for overwrite in (False, True):
        extract(convnet(), images, tmp_path, overwrite=overwrite)
    assert threads == {threading.get_ident()}


def test_unreadable_images_are_skipped_on_request_and_recorded(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "test/eel/7.png").write_bytes((data / "test/eel/7.png").read_bytes()[:900])
    (data / "train/cat/notes.jpg").write_text("no image")
    trace = extract(convnet(), data, tmp_path / "run", skip_unreadable=True)
    assert (len(trace), trace.provenance["skipped"]) == (59, ["train/cat/notes.jpg", "test/eel/7.png"])
    model = ll.runtime.load(trace.path, "static", setting=0, model=convnet())
    frame = ll.runtime.predict(model, data, skip_unreadable=True)
    pd.testing.assert_series_equal(frame["sample_id"], pd.Series(trace.ids), check_names=False, check_dtype=False)


@pytest.mark.parametrize(
    ("error", "cause"), [(ConnectionError(), "ConnectionError"), (OSError(28, "No space left on device"), "No space")]
)
def test_a_failed_download_names_its_cause(images, tmp_path, monkeypatch, error, cause):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(timm, "create_model", fail)
    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    with pytest.raises(ll.LayerlensError, match=f"resnet18 from the Hugging Face hub.*{cause}.*--weights"):
        extract("resnet18", images, tmp_path / "run")
    with pytest.raises(ll.LayerlensError, match=f"from the Hugging Face hub.*{cause}"):
        extract(torch.nn.Identity(), "hf://datasets/owner/name", tmp_path / "run")
    assert not (tmp_path / "run").exists()
