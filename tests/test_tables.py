import numpy as np
import pandas as pd
import pytest
from samples import synthetic_logits

import layerlens as ll
from layerlens.report.summary import summarise
from layerlens.tables.comparison import group_seeds
from layerlens.tables.registry import TABLES

PROMISED = {
    "layers": "layer name accuracy ece nll temperature ece_scaled nll_scaled",
    "reliability": "layer bin count confidence accuracy",
    "decisions": "sample_id k decision_layer stable ecsl awf",
    "flips": "sample_id flips first_flip max_run",
    "policies": "policy threshold setting accuracy mean_layers cost",
    "anytime": "method layer accuracy",
    "sets": "method layer coverage size consistency",
}


def test_every_table_is_saved_as_its_function_returns_it(trace, tmp_path):
    analysis = ll.tables.analyze(trace.save(tmp_path))
    assert set(TABLES) <= set(ll.tables.__all__)
    for name, columns in PROMISED.items():
        assert set(columns.split()) <= set(analysis.tables[name])
    for name in analysis.tables:
        pd.testing.assert_frame_equal(
            pd.read_parquet(tmp_path / "tables" / f"{name}.parquet"), getattr(ll.tables, name)(trace)
        )
    lines = summarise(ll.load(tmp_path), analysis).splitlines()
    assert len(lines) <= 65
    assert max(len(line) for line in lines if str(tmp_path) not in line) <= 100


@pytest.mark.parametrize(
    ("shape", "changes", "present", "absent"),
    [
        ((1, 100, 2), {}, "layers", None),
        ((48, 100, 3), {}, "policies", None),
        ((3, 100, 4), {"labels": None}, "layers", "reliability"),
        ((3, 100, 4), {"split": "test"}, "layers", "pcee"),
        ((3, 2, 4), {}, "reliability", "sets"),
    ],
)
def test_what_does_not_apply_is_left_out_and_the_rest_is_drawn(tmp_path, shape, changes, present, absent):
    trace = ll.Trace.from_logits(**dict(zip(("logits", "labels"), synthetic_logits(*shape), strict=True)) | changes)
    analysis = ll.tables.analyze(saved := trace.save(tmp_path))
    assert present in analysis.tables
    assert absent is None or analysis.left_out[absent].removeprefix("it ") in " ".join(
        summarise(saved, analysis).split()
    )
    assert ll.figures.regenerate(tmp_path, formats=["png"])[0].figures


def test_a_table_that_no_longer_applies_does_not_linger(trace, tmp_path):
    ll.tables.analyze(trace.save(tmp_path))
    ll.tables.analyze(tmp_path, alpha=0.001)
    assert not (tmp_path / "tables" / "sets.parquet").exists()


def saved_runs(folder, name, cost, seeds, layers):
    logits = [synthetic_logits(5, seed=seed) for seed in seeds]
    traces = [ll.Trace.from_logits(z[layers], y, cost=cost) for z, y in logits]
    return [trace.save(folder / f"{name}-seed{seed}") for trace, seed in zip(traces, seeds, strict=True)]


@pytest.fixture
def small_and_large(tmp_path):
    return saved_runs(tmp_path, "small", [1, 2, 5], [0, 1], slice(3)), saved_runs(
        tmp_path, "large", [1, 2, 4, 7, 10], [2, 3, 4], slice(5)
    )


def test_seeds_are_grouped_and_other_runs_are_not(small_and_large, trace, tmp_path):
    small, large = small_and_large
    others = [trace.save(tmp_path / name) for name in ("resnet50", "resnet101")]
    groups = group_seeds([*small, *large, *others])
    assert {name: len(runs) for name, runs in groups.items()} == {"small": 2, "large": 3, "resnet50": 1, "resnet101": 1}
    each = np.array([ll.tables.layers(run)["accuracy"] for run in large])
    rows = ll.tables.compare_layers(large)
    np.testing.assert_allclose(rows[["accuracy", "accuracy_sd"]].T, [each.mean(axis=0), each.std(axis=0, ddof=1)])


def test_the_pareto_front_is_the_deployable_rows_that_nothing_beats(small_and_large):
    rows = ll.tables.compare_policies([*small_and_large[0], *small_and_large[1]]).query("deployable")
    points = rows[["macs", "accuracy"]].to_numpy() * [-1, 1]
    unbeaten = {tuple(p) for p in points if not ((points >= p).all(axis=1) & (points > p).any(axis=1)).any()}
    assert set(map(tuple, points[rows["pareto"]])) == unbeaten


def test_large_against_small_takes_its_thresholds_from_cal(small_and_large):
    small, (large, *_) = small_and_large
    table = ll.tables.equal_cost({"small": small, "large": [large]}).set_index("policy")
    on_cal = ll.tables.policies(large, policy="confidence", split="cal").query("macs <= 5")
    best = on_cal.loc[on_cal["accuracy"].idxmax(), "threshold"]
    tested = ll.tables.policies(large, policy="confidence").set_index("threshold").loc[best]
    assert table.loc["confidence", ["threshold", "accuracy", "macs"]].tolist() == [
        best,
        tested["accuracy"],
        tested["macs"],
    ]
    assert (table["chosen"].sum(), "oracle" in table.index) == (1, False)


def test_calibrators_wait_to_be_asked_for_on_a_large_trace(trace, tmp_path, monkeypatch):
    monkeypatch.setattr("layerlens.tables.registry.SMALL_TRACE", 1000)
    analysis = ll.tables.analyze(trace.save(tmp_path))
    assert "calibration" not in analysis.tables
    assert f"`layerlens analyze {tmp_path} --only calibrators`" in analysis.left_out["calibrators"]
    assert set(ll.tables.analyze(tmp_path, only="calibrators").tables) == {"calibration"}
    ll.tables.analyze(tmp_path)
    assert (tmp_path / "tables" / "calibration.parquet").exists()


def test_analyze_takes_a_choice_of_policies_beside_the_runs_own(trace, tmp_path):
    ll.plan(trace := trace.save(tmp_path), accuracy=0.5).save(tmp_path)
    tables = ll.tables.analyze(trace, only="policies", policy=["pcee", "static"]).tables
    assert set(tables["policies"]["policy"]) == {"pcee", "static"}
    assert tables["certified"]["target"].item() == 0.5
