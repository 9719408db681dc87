import csv
import io
import os
import re
import shutil
import subprocess
from base64 import b64encode
from dataclasses import replace
from datetime import UTC, datetime
from html import unescape
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from nbclient import NotebookClient
from samples import encoded, picture, synthetic_logits
from test_figures import AWKWARD
from test_regression import Regressor

import layerlens as ll
from layerlens.extract import extract
from layerlens.figures import writing
from layerlens.figures.catalogue import Catalogue
from layerlens.figures.paper_tables import PRINTED
from layerlens.figures.sheets import SHEETS
from layerlens.figures.typeset import Miss, Printed, comma_separated, latex, markdown
from layerlens.tables.saving import save_policy
from layerlens.training import train

SECRET, THUMBNAIL = "Secret", encoded(picture(0, np.random.default_rng(0), 8))
ROOT = Path(__file__).parents[1]
MAP = [[cell.strip() for cell in line.split("|")[1:-1]] for line in (ROOT / "docs/papers.md").read_text().splitlines()]
MAP = [row for row in MAP if len(row) == 5 and row[0] in ("PCEE", "Timeline", "Anytime", "layerlens")]


def test_the_map_has_every_numbered_item_and_every_file():
    def numbers(source, kind):
        items = (row[1] for row in MAP if row[0] == source and row[1].startswith(kind))
        return {int(number) for item in items for number in re.findall(r"\d+", item)}

    assert (numbers("PCEE", "Figure"), numbers("PCEE", "Table")) == (set(range(1, 16)), set(range(1, 9)))
    assert (numbers("Timeline", "Figure"), numbers("Timeline", "Table")) == (set(range(4, 9)), set(range(2, 24)))
    files = {name for row in MAP for name in re.findall("`(.*?)`", row[2])}
    assert files == {f"{name}.pdf" for name in SHEETS} | {f"table_{name}.tex" for name in PRINTED}
    assert all((ROOT / "extract" / name).exists() for row in MAP for name in re.findall("`(.*?)`", row[4]))


def test_everything_on_the_map_is_produced(images, tmp_path):
    traces = []
    for name in ("vit-small", "vit-large"):
        train(name, images, tmp_path / f"{name}.safetensors", epochs=1, precision="float32")
        traces.append(extract(tmp_path / f"{name}.safetensors", images, tmp_path / name, corrupt="blur:1"))
    save_policy(ll.plan(traces[0], budget=0.8), traces[0])
    ll.runtime.bench(ll.runtime.load(traces[0].path, "stability"), images, limit=4)
    x = torch.randn(200, 1)
    regression = extract(Regressor(), [(x, x[:, 0].sin())], tmp_path / "regression", regression=True)
    ll.tables.analyze(traces[0], by="class")
    # The second network is only there to be compared.
    ll.tables.analyze(traces[1], only="sets")
    ll.tables.analyze(regression)
    ll.tables.compare(traces)
    ll.figures.regenerate([trace.path for trace in (*traces, regression)], tmp_path / "out", formats=["pdf"])
    produced = {file.name for file in (tmp_path / "out").glob("*/*") if file.stat().st_size > 100}
    assert {name for row in MAP for name in re.findall("`(.*?)`", row[2])} <= produced
    gating = pd.read_csv(tmp_path / "out/vit-small/table_gating.csv").set_index("Policy")["Latency (ms)"]
    assert set(gating.dropna().index) == {"full model", "stability"}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A run with hostile names and with SECRET in all of its samples' data, and all that is drawn from it."""
    run, names = tmp_path_factory.mktemp("run"), [*AWKWARD[:4], "</script><script>alert(1)</script>"]
    logits, labels = synthetic_logits(classes=5)
    ids = [f"{SECRET}<b>{row}" for row in range(len(labels))]
    metadata = pd.DataFrame({"site": [f"{SECRET} {label % 2}" for label in labels]})
    trace = ll.Trace.from_logits(logits, labels, ids=ids, layers=names, classes=names, metadata=metadata)
    pictures, texts = dict.fromkeys(ids[::2], THUMBNAIL), dict.fromkeys(ids[1::2], f"{SECRET} </td><img src=x>")
    replace(trace, thumbnails=lambda: pictures, excerpts=lambda: texts).save(run)
    ll.tables.analyze(run, by="site")
    return run, ll.figures.regenerate(run, formats=["svg"])[0]


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(writing, "SHEETS", Catalogue())


def test_the_report_is_self_contained_and_names_stay_text(awkward):
    run, drawn = awkward
    page = (drawn.folder / "report.html").read_text()
    assert (len(drawn.figures) >= 15, len(drawn.tables) >= 8) == (True, True)
    assert page.count('<img class="plot"') == len(drawn.figures)
    assert (page.count("<script>"), "_a<b>" in page, "_a&lt;b&gt;" in page) == (1, False, True)
    assert (f"{SECRET}<b>" in page, "<img src=x" in page) == (False, False)
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(re.findall(r' id="(.*?)"', page))
    assert str(run.parent) not in page
    assert "&lt;/script&gt;" in ll.load(run)._repr_html_() + ll.plan(ll.load(run), max_drop=0)._repr_html_()


def test_no_file_holds_the_samples_when_they_are_left_out_and_the_other_files_are_the_same(awkward, tmp_path):
    run, drawn = awkward
    before = {file.name: file.read_bytes() for file in shutil.copytree(drawn.folder, tmp_path / "sent").iterdir()}
    secrets = (SECRET.encode(), b64encode(THUMBNAIL))
    assert all(secret in before["report.html"] for secret in secrets)
    assert {"examples.svg", "calibration_by.svg", "table_exits_by.csv"} <= {
        n for n in before if secrets[0] in before[n]
    }
    ll.figures.regenerate(run, tmp_path / "sent", formats=["svg"], samples=False)
    after = {file.name: file.read_bytes() for file in (tmp_path / "sent").iterdir()}
    assert [name for name, content in after.items() if any(secret in content for secret in secrets)] == []
    assert {name for name in after if after[name] != before[name]} == {"report.html", "layerlens-files.json"}
    assert {"flips.svg", "trajectories.svg", "frontier.svg"} <= set(after)


def test_the_report_opens_with_the_header_and_the_summarys_answers(demo):
    run, printed = demo
    page = (run / "figures/report.html").read_text()
    day = datetime.fromtimestamp(max(file.stat().st_mtime for file in run.glob("tables/*.parquet")), UTC)
    counts = pd.read_parquet(run / "samples.parquet")["split"].value_counts()
    facts = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page[: page.index("</header>")]))
    assert (facts["Model"], facts["Data"], facts["Analysed"]) == ("DigitsNet", "digits", f"{day:%Y-%m-%d}")
    assert facts["Samples"].endswith(f"training, {counts['cal']} calibration, {counts['test']} test")
    answers = re.findall(r'<div id="answer-.*?</div>', page, re.DOTALL)
    assert len(answers) == 4
    for answer in answers:
        assert " ".join(unescape(re.sub("<.*?>", "", answer)).split()) in " ".join(printed.replace("`", "").split())


def test_a_format_that_was_drawn_before_is_kept_up_to_date(trace, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHEETS", Catalogue({name: SHEETS[name] for name in ["temperature_scaling"]}))
    ll.tables.analyze(trace.save(tmp_path), only="calibration")
    file = ll.figures.regenerate(tmp_path, formats=["svg"])[0].folder / "temperature_scaling.svg"
    before = file.read_text()
    ll.tables.analyze(tmp_path, only="calibration", bins=5)
    ll.figures.regenerate(tmp_path, formats=["png"])
    assert file.read_text() != before


def test_the_same_tables_give_the_same_report_on_any_day_and_other_files_are_safe(trace, tmp_path, no_plots):
    run = ll.tables.analyze(trace.save(tmp_path / "run"), only="decisions").folder.parent
    for table in run.glob("tables/*"):
        os.utime(table, (0, datetime(2020, 2, 29, 12, tzinfo=UTC).timestamp()))
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ll.LayerlensError, match="not written by layerlens"):
        ll.figures.regenerate(run, tmp_path)
    first, second = (
        (ll.figures.regenerate(run, tmp_path / name)[0].folder / "report.html").read_text() for name in "ab"
    )
    assert first == second
    assert re.findall(r"\b\d{4}-\d\d-\d\d\b", first) == ["2020-02-29"]


def test_each_format_escapes_and_marks_misses():
    table = Printed(["a_b", "x"], [["=SUM(1)|<i>", Miss("-1.50 ± 0.10")], ["[5]%", "+2"]])
    assert r"a\_b & x" in latex(table)
    assert r"\textcolor{red}{$-$1.50 $\pm$ 0.10}" in latex(table)
    assert r"| =SUM(1)\|\<i\> | -1.50 ± 0.10 (miss) |" in markdown(table)
    assert list(csv.reader(io.StringIO(comma_separated(table))))[1:] == [
        ["'=SUM(1)|<i>", "-1.50 ± 0.10 (miss)"],
        ["[5]%", "+2"],
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(awkward, tmp_path):
    tables = "\n\n".join(file.read_text() for file in awkward[1].folder.glob("*.tex"))
    (tmp_path / "all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,xcolor}}\begin{{document}}{tables}\end{{document}}"
    )
    assert subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, capture_output=True).returncode == 0


def test_the_notebooks_run_on_the_demo(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERLENS_RUN", os.fspath(shutil.copytree(demo[0], tmp_path / "demo")))
    notebooks = [nbformat.read(file, 4) for file in sorted(ROOT.glob("analysis/*.ipynb"))]
    assert len(notebooks) == 3
    for notebook in notebooks:
        cells = NotebookClient(notebook, timeout=120).execute().cells
        assert np.any(["image/png" in output.get("data", {}) for cell in cells for output in cell.get("outputs", [])])
