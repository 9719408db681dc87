import literal
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerlens as ll
from layerlens.analysis import count_flips, decide
from layerlens.analysis.decisions import depth_band

paths = st.lists(st.integers(0, 2), min_size=1, max_size=12)


@given(paths, st.integers(0, 3), st.integers(1, 4))
def test_decisions_follow_their_equations(path, label, k):
    found = decide(np.array(path)[:, None], np.array([label]), k)
    assert {name: column[0] for name, column in vars(found).items()} == literal.timeline(path, label, k)


@given(paths, st.integers(0, 3))
def test_flips_follow_their_equations(path, label):
    found = count_flips(np.array(path)[:, None], np.array([label]))
    assert {name: column[0] for name, column in vars(found).items()} == literal.flips(path, label)


def test_bands_are_the_papers():
    assert depth_band(np.arange(12), 12).tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert depth_band(np.array([2, 3, 6, 7]), 11).tolist() == [0, 1, 1, 2]


def test_summaries_of_a_case_small_enough_to_read():
    predictions = np.array([[0, 0, 0, 1], [1, 0, 0, 0], [0, 1, 0, 1], [1, 1, 1, 1]]).T
    trace = ll.Trace.from_logits(3.0 * np.eye(2)[predictions], [1, 0, 1, 1], split="test", order="layers-first")
    by_layer = ll.tables.decision_layers(trace, k=2)
    assert by_layer["cumulative"].tolist() == [0.5, 0.75, 0.75, 1]
    np.testing.assert_array_equal(by_layer["sbw"], [0.5, 0, np.nan, 0])
    summary = ll.tables.decision_summary(trace, k=2).iloc[0]
    assert summary[["mean", "median", "never_stable", "early", "mid", "late"]].tolist() == [
        1,
        0.5,
        0.25,
        0.5,
        0.25,
        0.25,
    ]
    assert summary["sd"] == pytest.approx(1.5**0.5)
    assert ll.tables.decision_classes(trace, k=2)[["samples", "decision_layer"]].to_numpy().tolist() == [[1, 1], [3, 1]]


def test_samples_that_never_settle_stand_apart():
    paths = [[0, 0, 0, 1], [1, 0, 0, 0], [1, 1, 1, 1], [1, 1, 1, 1], [0, 1, 0, 1], [1, 0, 1, 0]]
    logits = 3.0 * np.eye(2)[np.array(paths).T]
    trace = ll.Trace.from_logits(logits, [1, 0, 1, 1, 0, 1], split="test", order="layers-first")
    summary = ll.tables.decision_summary(trace, k=2).iloc[0]
    assert summary[["sbw", "settled_wrong", "never_wrong", "changes_later"]].tolist() == [0.5, 0.25, 1, 0.25]
    assert summary[["samples", "settled_count", "never_count", "settled_layer"]].tolist() == [6, 4, 2, 0.25]
    assert summary[["half_layer", "half_share", "settled_late", "late"]].tolist() == [0, 0.5, 0, 1 / 3]
    assert summary[["settled_wrong_low", "settled_wrong_high"]].tolist() == pytest.approx([0.0456, 0.6994], abs=1e-4)
    layers = ll.tables.decision_layers(trace, k=2)
    assert layers["count"].tolist() == [3, 1, 0, 2]
    assert layers["settled_count"].tolist() == [3, 1, 0, 0]
    assert layers["settled_cumulative"].tolist() == [3 / 6, 4 / 6, 4 / 6, 4 / 6]
    np.testing.assert_array_equal(layers["settled_wrong"], [1 / 3, 0, np.nan, np.nan])
    np.testing.assert_array_equal(layers["changes_later"], [1 / 3, 0, np.nan, np.nan])
    assert ll.tables.decision_classes(trace, k=2)["settled_wrong"].tolist() == [0, 1 / 3]


def test_no_layer_is_named_where_under_half_of_the_samples_settle():
    logits = 3.0 * np.eye(2)[np.array([[0, 0, 0], [0, 1, 0], [1, 0, 1]]).T]
    trace = ll.Trace.from_logits(logits, [0, 0, 0], split="test", order="layers-first")
    summary = ll.tables.decision_summary(trace, k=2).iloc[0]
    assert summary[["half_layer", "half_share"]].isna().all()
    assert summary["median"] == 2
