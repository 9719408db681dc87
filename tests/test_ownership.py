"""Nothing of the user's is lost, and nothing stale is shown, also when commands overlap."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from samples import synthetic_logits

import layerlens as ll
from layerlens.figures import writing
from layerlens.figures.catalogue import Catalogue
from layerlens.tables import certificate
from layerlens.tables.saving import save_policy
from layerlens.trace.folder.latency import replace_latency

VERSION_1 = Path(__file__).parent / "fixtures/v1/run"
FIRST_PROMISE = "at least 60%"


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They are slow, and the report and printed tables are written in the same way."""
    monkeypatch.setattr(writing, "SHEETS", Catalogue())


@pytest.fixture
def run(trace, tmp_path):
    return trace.save(tmp_path / "run").path


def plan(run, accuracy=0.6):
    save_policy(ll.plan(trace := ll.load(run), accuracy=accuracy), trace)


def analyze(run):
    ll.tables.analyze(run, only="calibration")


def figures(run):
    return (ll.figures.regenerate(run)[0].folder / "report.html").read_text()


def bench(run, policy="certified", trace_id=None):
    replace_latency(run, trace_id or ll.load(run).id, {"policy": policy}, {"policy": policy, "speedup": 2.0})


def replace_trace(run, overwrite=True):
    ll.Trace.from_logits(*synthetic_logits(seed=1)).save(run, overwrite=overwrite)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.stat().st_size}


def meanwhile(monkeypatch, module, name, action):
    """Runs `action` once, just after the first call of a function."""
    function = getattr(module, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(module, name, function)
        result = function(*arguments, **options)
        action()
        return result

    monkeypatch.setattr(module, name, interrupted)


def by_sample(file):
    pq.write_table(pq.read_table(file).sort_by("sample_id"), file, compression="none", use_dictionary=False)


def backwards(file):
    pd.read_parquet(file).sort_values(["layer", "sample_id"], ascending=False).to_parquet(file, index=False)


def recompressed(file):
    pd.read_parquet(file).to_parquet(file, compression="zstd")


def without_ids(file):
    pd.read_parquet(file).drop(columns="sample_id").iloc[::-1].to_parquet(file, index=False)


@pytest.mark.parametrize("rewrite", [by_sample, backwards, recompressed, without_ids])
@pytest.mark.parametrize("part", ["logits/cal-00000.parquet", "predictions/part-00000.parquet", "samples.parquet"])
@pytest.mark.parametrize("version_1", [False, True])
def test_a_rewritten_part_is_read_right_or_refused(arrays, tmp_path, monkeypatch, rewrite, part, version_1):
    def everything():
        trace = ll.load(run)
        return [values.tolist() for values in (trace.ids, trace.labels, trace.logits(), *trace.readings())]

    monkeypatch.setattr("layerlens.trace.folder.logits.BLOCK_SAMPLES", 100)
    run = tmp_path / "run"
    shutil.copytree(VERSION_1, run) if version_1 else ll.Trace.from_logits(*arrays).save(run)
    expected = everything()
    (recompressed if (rewrite, part) == (backwards, "samples.parquet") else rewrite)(run / part)
    try:
        found = everything()
    except ll.LayerlensError as error:
        found = str(error)
    assert found == expected or part in found


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("policy.json", plan),
        ("tables/certified.parquet", plan),
        ("tables/layers.parquet", analyze),
        ("tables/layerlens-files.json", analyze),
        ("tables/latency.parquet", bench),
        (".staging/notes.txt", replace_trace),
        ("unfinished.json", replace_trace),
        (".lock", replace_trace),
        ("thumbnails.parquet", replace_trace),
        ("logits/test-00007.parquet", replace_trace),
    ],
)
def test_the_users_file_is_kept_and_the_command_refused(run, name, command):
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_text('{"mine": true}')
    before = contents(run)
    with pytest.raises(ll.LayerlensError, match=name.removesuffix("/notes.txt")):
        command(run)
    assert contents(run) == before


@pytest.mark.parametrize("name", [".staging/notes.txt", "unfinished.json"])
def test_a_folder_is_no_unfinished_run_for_having_such_a_name_in_it(trace, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"command": "mine"}')
    with pytest.raises(ll.LayerlensError, match="in the way"):
        trace.save(tmp_path, overwrite=True)
    assert list(contents(tmp_path)) == [tmp_path / name]


def test_the_users_files_do_not_hinder_commands_that_write_elsewhere(run):
    mine = [run / "policy.json", run / "logits/test-2024.parquet"]
    for file in mine:
        file.write_text("[]")
    replace_trace(run)
    (run / "unfinished.json").write_text("[]")
    assert "policies" in ll.tables.analyze(run, only="policies").tables
    assert [file.read_text() for file in mine] == ["[]", "[]"]


def test_a_table_that_the_user_has_edited_is_theirs(run):
    analyze(run)
    file = run / "tables/layers.parquet"
    pd.read_parquet(file).assign(note="mine").to_parquet(file)
    with pytest.raises(ll.LayerlensError, match=r"layers\.parquet is in the way"):
        analyze(run)
    replace_trace(run)
    assert list(run.glob("tables/*.parquet")) == [file]


def test_a_damaged_policy_is_mended_by_planning_again(run):
    plan(run)
    (run / "policy.json").write_bytes((run / "policy.json").read_bytes()[:-40])
    plan(run, 0.5)
    assert ll.Policy.load(run).goal.value == 0.5


@pytest.mark.parametrize("change", [lambda run: plan(run, 0.5), replace_trace], ids=["plan", "extract"])
@pytest.mark.parametrize("command", ["figures", "analyze"])
def test_a_command_that_is_overtaken_writes_nothing(run, monkeypatch, command, change):
    plan(run)
    module, name, work = {
        "figures": (writing, "render_report", figures),
        "analyze": (certificate, "best_plain_cut", lambda run: ll.tables.analyze(run, only="policies")),
    }[command]
    after_change = {}
    meanwhile(monkeypatch, module, name, lambda: (change(run), after_change.update(contents(run))))
    with pytest.raises(ll.LayerlensError, match="has changed since"):
        work(run)
    assert contents(run) == after_change


def test_a_plan_or_bench_of_a_trace_that_has_been_replaced_is_not_saved(run):
    policy = ll.plan(old := ll.load(run), accuracy=0.6)
    replace_trace(run)
    analyze(run)
    before = contents(run)
    for late in (lambda: save_policy(policy, old), lambda: bench(run, "pcee", old.id), lambda: ll.tables.analyze(old)):
        with pytest.raises(ll.LayerlensError, match="has changed since"):
            late()
    assert contents(run) == before


def test_a_plan_waits_for_figures_that_are_being_written_and_then_discards_them(run, monkeypatch):
    plan(run)
    planner = threading.Thread(target=plan, args=(run, 0.5))
    meanwhile(monkeypatch, writing, "require_free", lambda: (planner.start(), planner.join(0.5)))
    ll.figures.regenerate(run)
    planner.join()
    assert not (run / "figures/report.html").exists()


def test_a_copy_without_dot_files_is_a_whole_run(run, tmp_path):
    plan(run)
    analyze(run)
    bench(run, "pcee")
    assert FIRST_PROMISE in figures(run)
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    plan(copy, 0.5)
    assert not (copy / "figures/report.html").exists()
    assert "at least 50%" in figures(copy)
    assert pd.read_parquet(copy / "tables/latency.parquet")["policy"].tolist() == ["pcee"]


def test_a_policy_that_was_swapped_by_hand_has_no_results(run, tmp_path):
    plan(run)
    analyze(run)
    bench(run)
    shutil.copy(ll.plan(ll.load(run), accuracy=0.5).save(tmp_path / "other.json"), run / "policy.json")
    assert FIRST_PROMISE not in figures(run)
    bench(run, "pcee")
    assert pd.read_parquet(run / "tables/latency.parquet")["policy"].tolist() == ["pcee"]


def as_version_1(run):
    for index in run.glob("*/layerlens-files.json"):
        index.unlink()
        names = [file.name for file in index.parent.iterdir()]
        index.with_name(".layerlens.json").write_text(json.dumps(dict.fromkeys(names, ll.load(run).id)))


def test_the_index_of_version_1_still_counts(run):
    plan(run)
    analyze(run)
    bench(run, "pcee")
    figures(run)
    as_version_1(run)
    assert FIRST_PROMISE in figures(run)
    as_version_1(run)
    plan(run, 0.5)
    assert not (run / "figures/report.html").exists()
    analyze(run)
    assert len(pd.read_parquet(run / "tables/latency.parquet")) == 1


def test_a_report_that_has_lost_its_index_is_neither_deleted_nor_left_stale(run):
    ll.plan(ll.load(run), accuracy=0.6).save(run)
    analyze(run)
    figures(run)
    (run / "figures/layerlens-files.json").unlink()
    for command in (lambda: plan(run, 0.5), lambda: replace_trace(run)):
        with pytest.raises(ll.LayerlensError, match=r"report\.html would be out of date"):
            command()
    assert ll.Policy.load(run).goal.value == 0.6


def test_a_comparison_goes_with_either_of_its_traces(run, tmp_path):
    other = ll.Trace.from_logits(*synthetic_logits(seed=2)).save(tmp_path / "other")
    folder = ll.tables.compare([ll.load(run), other]).folder
    assert list(folder.glob("*.parquet"))
    replace_trace(other.path)
    assert not list(folder.glob("*.parquet"))


def test_another_probe_asks_before_it_discards_measured_latencies(tmp_path):
    from torch import manual_seed, nn, randn

    from layerlens.extract import extract

    manual_seed(0)
    inputs, model = randn(200, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8))
    data = [(inputs, inputs.argmax(dim=1))]
    first = extract(model, data, tmp_path, taps="0,2")
    bench(tmp_path, "pcee")
    with pytest.raises(ll.LayerlensError, match=r"latency\.parquet.*--overwrite"):
        extract(model, data, tmp_path, taps="0,2", probe="paper")
    np.testing.assert_array_equal(ll.load(tmp_path).logits(), first.logits())
    assert (tmp_path / "tables/latency.parquet").exists()
    assert extract(model, data, tmp_path, taps="0,2", probe="paper", overwrite=True).id != first.id
    assert not (tmp_path / "tables/latency.parquet").exists()
