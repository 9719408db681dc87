"""Policies that a user defines with `@ll.policy`."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import layerlens as ll
from layerlens.analysis.policies import POLICIES, Rule


@pytest.fixture(autouse=True)
def forget_own_policies():
    yield
    for name in [name for name, kind in POLICIES.items() if kind.is_own]:
        del POLICIES[name]


def rows_of(trace, name):
    return ll.tables.policies(trace, policy=name).drop(columns="policy")


@pytest.mark.parametrize(
    "function",
    [
        lambda seen: seen.confidence,
        lambda seen: seen.confidence[-1],
        lambda seen: seen.probabilities.max(axis=2),
        lambda seen: softmax(seen.logits[-1].astype(float), axis=1).max(axis=1),
        lambda cal: [Rule(lambda seen: seen.confidence)],
        lambda cal: lambda seen: seen.confidence * cal.read_logits().shape[2] / cal.classes,
    ],
)
def test_every_form_gives_what_the_built_in_policy_does(trace, function):
    ll.policy("mine")(function)
    pd.testing.assert_frame_equal(rows_of(trace, "mine"), rows_of(trace, "confidence"))


def test_it_joins_every_table_of_policies(trace, tmp_path):
    ll.policy("margin")(lambda seen: seen.margin)
    tables = ll.tables.analyze(trace.save(tmp_path), only="policies", by="class").tables
    tables["compare_policies"] = ll.tables.compare_policies([trace])
    for name in ("policies", "exits", "operating_points", "exits_by", "policy_differences", "compare_policies"):
        assert "margin" in set(tables[name]["policy"]), name


def test_booleans_need_no_threshold_and_other_scales_get_their_own(trace):
    ll.policy("sure")(lambda seen: seen.confidence >= 0.8)
    assert rows_of(trace, "sure")["cost"].item() == rows_of(trace, "confidence")["cost"][80]
    ll.policy("top logit")(lambda seen: seen.logits.max(axis=2))
    rows, top = rows_of(trace, "top logit"), trace.logits("test").max(axis=2)
    assert rows["threshold"][50] == pytest.approx(np.median(trace.logits("cal").max(axis=2)), abs=0.01)
    leaves = (top >= rows["threshold"][50]) | (np.arange(5) == 4)[:, None]
    assert rows["mean_layers"][50] == pytest.approx(leaves.argmax(axis=0).mean() + 1)
    assert rows["target_met"].isna().all()


def test_a_new_definition_or_variable_gives_fresh_results(trace):
    ll.policy("mine")(lambda seen: seen.margin)
    before, scale = rows_of(trace, "mine"), 0.5
    ll.policy("mine")(lambda seen: seen.confidence * scale)
    halved, scale = rows_of(trace, "mine"), 1
    assert not halved.equals(before)
    assert halved["cost"][40] == rows_of(trace, "confidence")["cost"][80]
    assert rows_of(trace, "mine").equals(rows_of(trace, "confidence"))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda seen: seen.prediction == seen.labels, "reads the label"),
        (lambda cal: [Rule(lambda seen: np.exp(seen.label_logprob))], "reads the label"),
        (lambda seen: seen.prediction == seen.prediction[-1], "looks ahead"),
        (lambda seen: seen.logits.max(axis=2) / seen.logits.max(axis=(0, 2)), "looks ahead"),
        (lambda seen: seen.confidence / seen.confidence.max(axis=1, keepdims=True), "other samples"),
        (lambda seen: np.random.default_rng().random(seen.margin.shape), "one call to the next"),
    ],
)
def test_what_a_running_model_could_not_follow_is_measured_but_not_deployable(trace, function, reason):
    ll.policy("cheat")(function)
    assert not rows_of(trace, "cheat")["deployable"].any()
    points = ll.tables.operating_points(trace)
    for table in (points, ll.tables.exits_by(trace, "class"), ll.tables.policy_differences(trace)):
        assert "cheat" not in set(table["policy"])
    assert reason in points.attrs["left_out"]["cheat"]
    assert not ll.tables.compare_policies([trace]).query("policy == 'cheat'")["pareto"].any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda seen: seen.confidence.T, r"shape \(exits so far, samples\)"),
        (lambda seen: seen.confidance, "asks for `confidance`"),
        (lambda seen: None, "returned NoneType"),
        (lambda seen: seen.confidence.fill(0), "read-only"),
    ],
)
def test_mistakes_are_named(trace, function, message):
    ll.policy("mine")(function)
    with pytest.raises(ValueError, match=message):
        ll.tables.policies(trace)


def test_the_built_in_names_are_kept():
    with pytest.raises(ll.LayerlensError, match="another name"):
        ll.policy("pcee")(lambda seen: seen.margin)
    with pytest.raises(ll.LayerlensError, match="needs a name"):
        ll.policy(lambda seen: seen.margin)


@pytest.mark.parametrize("function", [lambda seen: seen.margin, lambda seen: seen.logits[..., 0]])
def test_it_is_left_out_where_the_trace_lacks_what_it_reads(trace, function):
    ll.policy("mine")(function)
    readings = trace.readings()
    bare = ll.Trace.from_predictions(readings.prediction, readings.confidence, trace.labels)
    assert "needs logits" in ll.tables.policies(bare).attrs["left_out"]["mine"]


def test_it_can_read_a_calibrator(trace):
    ll.policy("mine", transform="temperature")(lambda seen: seen.confidence)
    pd.testing.assert_frame_equal(rows_of(trace, "mine"), rows_of(trace, "confidence-scaled"))


def test_the_manuals_examples_run(trace, tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace('"runs/demo"', "run"), {"run": trace.save(tmp_path).path})
    assert {"margin", "discounted"} < set(ll.tables.operating_points(trace)["policy"])
