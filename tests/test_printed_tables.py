"""The tables that `layerlens figures` prints: captions, sample sizes and digits."""

import re

import numpy as np
import pandas as pd
import pytest
from samples import synthetic_logits
from test_figures import restless  # noqa: F401

import layerlens as ll
from layerlens.figures.digits import CHANGE, GAP, SCORE, SHARE, number
from layerlens.figures.paper_tables import PRINTED
from layerlens.figures.typeset import Column, Miss, Printed, comma_separated, latex, markdown, printed


def every_table(tables):
    return {name: entry.make(frame, tables) for name, entry, frame in PRINTED.available(tables, {})}


def column(table, heading):
    return [row[list(table.header).index(heading)] for row in table.rows]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    logits, labels = synthetic_logits(samples=600)
    trace = ll.Trace.from_logits(logits, labels, split=["cal", "test"] * 300).save(tmp_path_factory.mktemp("run"))
    return ll.tables.analyze(trace, by="class").tables


def test_every_table_has_a_caption_a_sample_size_and_no_idle_digits(saved):
    tables = every_table(saved)
    assert {
        "suspects",
        "calibrators",
        "selective",
        "policy_differences",
        "calibration_by",
        "exits_by",
        "sets_by",
    } <= set(tables)
    for name, table in tables.items():
        size = "The first 20 of 600 labelled samples." if name == "suspects" else "Measured on 300 test samples."
        assert size + r"}\label{tab:" + name + "}" in latex(table)
        assert markdown(table).startswith(table.caption[:20])
        for heading in {"Accuracy (%)", "ECE (%)", "Coverage (%)", "Agreement (%)"} & set(table.header):
            digits = r"[-+]?\d+(\.\d)?" if heading == "ECE (%)" or name == "policy_differences" else r"\d+"
            assert all(re.fullmatch(digits, cell) or isinstance(cell, Miss) for cell in column(table, heading)), name


def test_the_sample_size_says_how_many_have_labels():
    logits, labels = synthetic_logits(samples=100)
    trace = ll.Trace.from_logits(logits, np.where(np.arange(100) < 40, labels, -1), split=["test"] * 100)
    table = every_table({"layers": ll.tables.layers(trace), "flips": ll.tables.flips(trace)})["accuracy_by_layer"]
    assert table.sample_size == "Measured on 100 test samples, of which 40 have labels."


def test_digits_follow_the_sample_size():
    assert [number(0.87654, SHARE, samples) for samples in (999, 1000, 250_000)] == ["88", "87.7", "87.65"]
    assert [number(0.87654, SCORE, samples) for samples in (999, 1000)] == ["0.88", "0.877"]
    assert [number(value, CHANGE, 1000) for value in (-0.0001, -0.012)] == ["+0.0", "-1.2"]
    assert [number(0.0246, GAP, samples) for samples in (99, 100, 250_000)] == ["2", "2.5", "2.46"]


@pytest.mark.parametrize(
    ("accuracy", "samples", "text"),
    [(0.5998, 5000, "59.98"), (0.597, 300, "59.7"), (0.55, 300, "55"), (0.6, 300, "60")],
)
def test_a_miss_never_reads_as_its_target(accuracy, samples, text):
    met = pd.array([accuracy >= 0.6], "boolean")
    frame = pd.DataFrame({"accuracy": accuracy, "threshold": 0.6, "target_met": met, "samples": samples})
    ((cell,),) = printed(frame, accuracy=Column("Accuracy", SHARE)).rows
    assert (cell, isinstance(cell, Miss)) == (text, accuracy < 0.6)


def test_samples_that_never_settle_have_their_own_row(restless):  # noqa: F811
    tables = every_table({name: getattr(ll.tables, name)(restless) for name in ("decision_layers", "decision_summary")})
    wrong = tables["stable_but_wrong"]
    assert (column(wrong, "Name"), column(wrong, "Samples")) == (["L0", "L1", "L2", "never"], ["5", "2", "0", "3"])
    assert column(wrong, "95% interval")[-1] == "44 to 100"
    assert column(tables["decision_distributions"], "Name")[-1] == "never"
    shares = [column(tables["decision_depth"], f"{band} (%)")[1] for band in ("Early", "Mid", "Late", "Never")]
    assert shares == ["50", "20", "0", "30"]


@pytest.mark.parametrize(("timed", "shown"), [(None, False), ("pcee", False), ("stability", True)])
def test_latency_is_a_column_only_if_a_gate_was_timed(saved, timed, shown):
    latency = {"policy": [timed], "threshold": None, "latency_mean_ms": 2.0, "full_latency_mean_ms": 5.0}
    table = every_table({"policies": saved["policies"], **({"latency": pd.DataFrame(latency)} if timed else {})})[
        "gating"
    ]
    assert ("Latency (ms)" in table.header, "Latency" in table.full_caption) == (shown, shown)
    if shown:
        assert column(table, "Speed-up") == ["1.0", "\N{EN DASH}", "2.5", "\N{EN DASH}"]
        assert comma_separated(table).splitlines()[2].endswith(",,")


def test_the_full_model_is_the_classifier_and_not_a_last_probe(saved):
    table = every_table({"policies": saved["policies"], "baseline": pd.DataFrame({"accuracy": [0.12]})})["gating"]
    assert column(table, "Accuracy (%)")[0] == "12"


def test_a_long_table_breaks_across_pages():
    assert r"\begin{table}" in latex(Printed(["a"], [["1"]] * 40))
    assert r"\begin{longtable}" in latex(Printed(["a"], [["1"]] * 41))
