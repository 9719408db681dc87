"""Tables divided by class or by a column, and the intervals on them."""

import json

import numpy as np
import pandas as pd
import pytest
from samples import synthetic_logits
from scipy import stats

import layerlens as ll
from layerlens.analysis.estimates import Parts
from layerlens.tables.breakdown import breakdown
from layerlens.tables.saving import read_tables, save_policy
from layerlens.trace.folder.derived import Origin

SITES = np.array(["north", "south", None], object)[np.arange(600) % 3]


@pytest.fixture
def trace(arrays):
    return ll.Trace.from_logits(*arrays, cost=[1, 2, 4, 7, 10], metadata={"site": SITES})


def only_in_test(trace, site):
    """All of `cal`, and one site's `test` samples."""
    return trace.subset((trace.split == "cal") | (site == SITES))


def values_of(column, by="x"):
    trace = ll.Trace.from_logits(*synthetic_logits(1, len(column), 2), split="test", metadata={"x": column})
    divided = breakdown(trace, by)
    return dict(zip(divided.values, divided.parts.sizes.tolist(), strict=True))


@pytest.mark.parametrize("table", ["decision_summary", "decision_layers", "sets"])
@pytest.mark.parametrize(("value", "site"), [("south", "south"), ("(missing)", None)])
def test_a_value_has_the_rows_of_its_test_samples_with_all_of_cal(trace, table, value, site):
    rows = getattr(ll.tables, table)(trace, by="site").query("value == @value").drop(columns=["by", "value"])
    expected = getattr(ll.tables, table)(only_in_test(trace, site))[rows.columns]
    pd.testing.assert_frame_equal(rows.reset_index(drop=True), expected)


def test_each_value_gets_the_policies_that_were_chosen_on_all_of_cal(trace, tmp_path):
    trace, south = trace.save(tmp_path), only_in_test(trace, "south")
    save_policy(policy := ll.plan(trace, accuracy=0.6), trace)
    rows = ll.tables.exits_by(trace, "site").query("value == 'south'").set_index("policy")
    measured = ["accuracy", "agreement", "mean_layers", "cost"]
    expected = ll.tables.operating_points(south).set_index("policy")[["threshold", "setting", *measured]]
    pd.testing.assert_frame_equal(rows.drop("certified")[expected.columns], expected)
    compared = [*measured, "full_accuracy", "accuracy_low"]
    assert rows.loc["certified", compared].tolist() == pytest.approx(
        ll.tables.certified(south, policy)[compared].iloc[0]
    )
    np.testing.assert_allclose(rows["change"], rows["accuracy"] - rows["full_accuracy"], atol=1e-12)
    shares = ll.tables.exits(trace, by="site", policy="pcee", threshold=0.7).query("value == 'south'")["share"]
    assert shares.tolist() == pytest.approx(ll.tables.exits(south, policy="pcee", threshold=0.7)["share"])


def test_analyze_saves_the_breakdowns_and_a_new_plan_renews_its_rows(trace, tmp_path):
    def saved():
        return read_tables(tmp_path / "tables", Origin.of([tmp_path]))

    trace = trace.save(tmp_path)
    analysis = ll.tables.analyze(trace, by=["site", "class"])
    for name in ("calibration_by", "decisions_by", "exits_by", "sets_by"):
        assert saved()[name].groupby("by")["value"].nunique().to_dict() == {"class": 7, "site": 3}
    assert "by" not in analysis.tables["sets"]
    for target in (0.5, 0.7):
        save_policy(ll.plan(trace, accuracy=target), trace)
        pd.testing.assert_frame_equal(
            saved()["exits_by"].query("by == 'site'").reset_index(drop=True), ll.tables.exits_by(trace, "site")
        )
    ll.plan(trace, accuracy=0.6).save(tmp_path)
    assert "exits_by" not in saved()
    ll.tables.analyze(trace, only="decisions")
    assert "decisions_by" not in saved()


def test_a_column_that_is_not_there_is_refused_with_those_that_are(trace, tmp_path):
    with pytest.raises(ll.LayerlensError, match=r"no column 'sit'.*class, prediction, site"):
        ll.tables.analyze(trace.save(tmp_path), by="sit")
    assert not (tmp_path / "tables").exists()
    with pytest.raises(ll.LayerlensError, match="site:all"):
        ll.tables.decisions_by(trace, "site:3")
    with pytest.raises(ll.LayerlensError, match="--by prediction"):
        ll.tables.decisions_by(ll.Trace.from_logits(trace.logits()), "class")


@pytest.mark.parametrize(
    ("column", "by", "expected"),
    [
        (pd.Series([10, 9, None, 9], dtype="Int64"), "x", {"9": 2, "10": 1, "(missing)": 1}),
        ([2.0, np.nan, 0.25, np.inf], "x", {"0.25": 1, "2": 1, "inf": 1, "(missing)": 1}),
        ([True, None, False], "x", {"False": 1, "True": 1, "(missing)": 1}),
        (["(missing)", None], "x", {"(missing)": 1, "((missing))": 1}),
        ([np.nan, np.nan], "x:2", {"(missing)": 2}),
        (np.arange(50), "x", {f"{low} to {low + 9}": 10 for low in range(0, 50, 10)}),
        ([0] * 70 + list(range(1, 31)), "x:3", {"0": 70, "1 to 30": 30}),
        (1 + np.arange(4) / 1e5, "x:2", {"1 to 1.00001": 2, "1.00002 to 1.00003": 2}),
        (pd.date_range("2020-01-01", periods=4), "x:1", {"2020-01-01 to 2020-01-04": 4}),
        (["2021-03-01", None, "2020-12-31"], "x:1", {"2020-12-31 to 2021-03-01": 2, "(missing)": 1}),
        (["2021-13-01", "2020-12-31"], "x", {"2020-12-31": 1, "2021-13-01": 1}),
        ([18.123, 25.910, 25.916, 12345.6], "x:2", {"18.1 to 25.9": 2, "25.9 to 12346": 2}),
        (np.arange(30), "x:all", dict.fromkeys(map(str, range(30)), 1)),
    ],
)
def test_values_of_a_column(column, by, expected):
    assert list(values_of(column, by).items()) == list(expected.items())


def test_of_thousands_of_values_the_rarest_are_pooled():
    column = [f"user {number}" for number in [*range(3000), 2999]]
    pooled = values_of(column)
    assert (len(pooled), pooled["user 2999"], pooled["(other)"]) == (101, 2, 2900)
    assert len(values_of(column, "x:all")) == 3000


def test_intervals_of_independent_samples_are_the_textbooks():
    values, part = np.random.default_rng(0).random(40), np.arange(40) % 2
    parts, own = Parts(part, 3), values[part == 1]
    share, mean = parts.share(values > 0.3), parts.mean(values)
    wilson = stats.binomtest((own > 0.3).sum(), 20).proportion_ci(method="wilson")
    assert (share.low[1], share.high[1]) == pytest.approx(wilson)
    assert (mean.low[1], mean.high[1]) == pytest.approx(stats.ttest_1samp(own, 0).confidence_interval())
    assert np.isnan([share, mean])[..., 2].all()


@pytest.mark.parametrize("repeats", [1, 10])
def test_intervals_cover_also_where_samples_repeat(repeats):
    random, units = np.random.default_rng(0), np.repeat(np.arange(60), repeats)
    parts = Parts(np.zeros(len(units), int), 1, units)
    draws, weights = random.random((2000, 60))[:, units], 1.0 + units % 3
    estimates = {
        0.8: parts.share(draws < 0.8),
        0.5: parts.mean(draws),
        1.5: parts.ratio(draws + 1, weights),
        -0.05: parts.change(draws < 0.8, (draws > 0.1) & (draws < 0.85)),
    }
    for truth, (_, low, high) in estimates.items():
        assert 0.93 < ((low <= truth) & (truth <= high)).mean() < 0.975, truth


def test_tables_count_a_group_as_one_draw():
    logits, labels = synthetic_logits(samples=100)
    plain = ll.Trace.from_logits(logits, labels, split="test")
    rows = np.repeat(np.arange(100), 10)
    noisy = logits[:, rows] + np.random.default_rng(0).normal(0, 1e-4, (5, 1000, 7))
    repeated = ll.Trace.from_logits(noisy, labels[rows], split="test", groups=rows)
    ends = ["never_stable_low", "never_stable_high", "settled_wrong_low", "settled_layer_high"]
    found, expected = (ll.tables.decision_summary(each, k=2)[ends] for each in (repeated, plain))
    np.testing.assert_allclose(found, expected, atol=0.005)


def test_sets_by_class_cover_a_hard_class_that_plain_sets_give_up():
    tables = []
    for seed in range(20):
        logits, labels = synthetic_logits(2, 3000, 6, seed)
        logits[:, :, 0] -= 3
        trace = ll.Trace.from_logits(logits, labels)
        tables.append(ll.tables.sets_by(trace, "class", method=["nested", "nested-by-class"]))
    coverage = pd.concat(tables).query("layer == 1").groupby(["method", "value"])["coverage"].mean()
    assert coverage["nested", "0"] < 0.8
    assert coverage["nested-by-class"].to_numpy() == pytest.approx(0.952, abs=0.012)


def test_a_class_with_too_few_samples_is_in_every_set(arrays):
    logits, labels = arrays
    trace = ll.Trace.from_logits(logits, np.where((labels == 3) & (np.arange(600) > 60), 2, labels))
    assert ll.prediction_sets(trace, "nested-by-class").mask()[..., 3].all()
    assert json.loads(ll.tables.sets(trace, method="nested-by-class")["settings"][0])["always_in"] == [3]
    assert "needs 99 of its `cal` samples" in ll.tables.sets(trace, alpha=0.01).attrs["left_out"]["nested-by-class"]
