import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import synthetic_logits
from scipy.stats import binom

import layerlens as ll
from layerlens.analysis import Costs
from layerlens.analysis.bounds import binomial_lower_bound, mean_is_below
from layerlens.planning import certify
from layerlens.report.verdicts import certificate, describe_plan
from layerlens.tables.saving import save_policy

COSTS = [1, 2, 4, 7, 10]


@pytest.fixture(scope="module")
def population():
    return ll.Trace.from_logits(*synthetic_logits(samples=40_000), "test", COSTS)


@pytest.fixture(scope="module")
def large():
    return ll.Trace.from_logits(*synthetic_logits(samples=8000, seed=1), cost=COSTS)


def achieved(policy, trace):
    exits, right = policy.exits(trace), trace.readings().label_rank == 0
    accuracy = right[exits, np.arange(len(exits))].mean()
    return {
        "accuracy": accuracy,
        "max_drop": right[-1].mean() - accuracy,
        "budget": trace.relative_costs()[exits].mean(),
    }


def test_the_binomial_bound_is_where_the_tail_reaches_five_percent():
    assert binom.sf(41, 50, binomial_lower_bound(np.array(42), 50, 0.95)) == pytest.approx(0.05)
    assert binomial_lower_bound(np.array(0), 50, 0.95) == 0


@pytest.mark.parametrize("chances", [(0.0, 0.98, 0.02), (0.1, 0.78, 0.12)])
def test_betting_seldom_passes_a_mean_at_the_limit_and_mostly_one_well_under_it(chances):
    losses = np.random.default_rng(0).choice([-1, 0, 1], (2000, 800), p=chances)
    assert mean_is_below(losses, 0.02, 1, 0.95).mean() <= 0.055
    assert mean_is_below(losses, 0.09, 1, 0.95).mean() > 0.9


@pytest.mark.parametrize("count", [400, 2000])
@pytest.mark.parametrize(("kind", "value"), [("accuracy", 0.7), ("max_drop", 0.05), ("budget", 0.4)])
def test_the_promise_holds_on_samples_sorted_by_class(population, count, kind, value):
    logits, random, misses, slack = population.logits(), np.random.default_rng(0), 0, []
    for _ in range(40):
        rows = random.integers(len(population), size=count)
        rows = rows[np.argsort(population.labels[rows], kind="stable")]
        policy = ll.plan(ll.Trace.from_logits(logits[:, rows], population.labels[rows], "cal", COSTS), **{kind: value})
        slack.append((achieved(policy, population)[kind] - value) * (1 if kind == "accuracy" else -1))
        misses += slack[-1] < 0
    assert misses <= 5
    assert np.mean(slack) < 1.3 / count**0.5


@pytest.mark.parametrize("goal", [{"accuracy": 0.7}, {"max_drop": 0.05}, {"budget": 0.4}], ids=str)
def test_the_samples_that_certify_a_policy_play_no_part_in_choosing_it(large, monkeypatch, goal):
    tested, passing, forecast_on, outcomes = [], certify.passing, set(), certify.Trial.outcomes

    def samples_in(trial):
        """A sample is known by its confidences at all the layers."""
        return set(map(tuple, trial.readings.confidence.T))

    def watching(trial, family):
        forecast_on.update(() if tested else samples_in(trial))
        return outcomes(trial, family)

    def recording(exam, sequence, variants):
        candidates = [[np.asarray(part).tolist() for part in vars(step.family).values()] for step in sequence]
        tested.append((candidates, variants[0].certifying))
        return passing(exam, sequence, variants)

    def candidates_after_changing(changed):
        other_logits, other_labels = synthetic_logits(samples=len(large), seed=2)
        logits = np.where(changed[:, None], other_logits, large.logits())
        ll.plan(ll.Trace.from_logits(logits, np.where(changed, other_labels, large.labels), large.split, COSTS), **goal)
        return tested[-1][0]

    monkeypatch.setattr(certify, "passing", recording)
    monkeypatch.setattr(certify.Trial, "outcomes", watching)
    policy = ll.plan(large, **goal)
    ((candidates, held),) = tested
    seen = samples_in(held)
    assert (len(forecast_on), forecast_on & seen) == (1000, set())
    certifies = np.array([tuple(sample) in seen for sample in large.readings().confidence.T])
    assert certifies.sum() == policy.samples == 3000
    assert set(large.split[certifies]) == {"cal"}
    assert candidates_after_changing(certifies) == candidates
    assert candidates_after_changing(~certifies) != candidates


def test_a_policy_file_needs_no_trace(large, tmp_path):
    policy = ll.Policy.load(ll.plan(large, accuracy=0.7).save(tmp_path / "served.json"))
    first = large.readings().select([policy.layers[0]])
    np.testing.assert_array_equal(policy.leaves(first), policy.exits(large) == policy.layers[0])


def test_the_plan_ignores_row_order_and_the_test_split(large):
    order = np.random.default_rng(0).permutation(len(large))
    labels = np.where(large.split == "test", 0, large.labels)
    other = ll.Trace.from_logits(large.logits()[:, order], labels[order], large.split[order], COSTS, ids=order)
    np.testing.assert_array_equal(ll.plan(other, accuracy=0.7).exits(large), ll.plan(large, accuracy=0.7).exits(large))


@pytest.mark.parametrize("name", ["trace", "large"])
def test_an_unreachable_target_is_refused_with_one_that_passes(request, name):
    trace = request.getfixturevalue(name)
    with pytest.raises(ll.NotCertified, match="highest that can") as refusal:
        ll.plan(trace, accuracy=0.99)
    assert ll.plan(trace, accuracy=refusal.value.best).goal.value == refusal.value.best > 0.7
    with pytest.raises(ll.NotCertified, match=r"lowest that can be met is 0\.1"):
        ll.plan(trace, budget=0.05)
    assert ll.plan(trace, budget=0.1).layers == (0,)


def test_no_drop_at_all_falls_back_to_the_last_exit(trace, tmp_path):
    policy = ll.plan(saved := trace.save(tmp_path), max_drop=0)
    assert (policy.layers, policy.expected_cost) == ((4,), 1)
    assert "not worth it" in describe_plan(save_policy(policy, saved))


def test_an_exit_that_does_not_pay_for_its_head_is_dropped_and_times_come_first(large):
    times = Costs((1, 1, 2, 3, 3), (0, 5, 0, 0, 0), 10, "seconds")
    timed = replace(large, times=times)
    assert 1 in ll.plan(timed, accuracy=0.72, cost="macs").layers
    assert (1 in (policy := ll.plan(timed, accuracy=0.72)).layers, policy.cost_unit) == (False, "seconds")


def test_it_says_when_a_plain_cut_is_as_good(large, tmp_path):
    logits = large.logits()
    trace = ll.Trace.from_logits(logits[[4, 4, 4]], large.labels, cost=[1, 5, 10]).save(tmp_path)
    policy = ll.plan(trace, accuracy=0.7)
    assert policy.layers == (0,)
    assert "plain cut" in describe_plan(save_policy(policy, trace))


def test_the_file_round_trips_and_is_bound_to_its_model(large, tmp_path):
    trace = replace(large, provenance={"weights": "a", "heads": "b"})
    policy = ll.plan(trace, max_drop=0.03)
    assert ll.Policy.load(file := policy.save(tmp_path)) == policy
    assert json.loads(file.read_text())["promise"].startswith("With 95% confidence, accuracy is at most 3 points")
    assert len(policy.exits(large)) == len(large)
    others = {
        "heads": replace(trace, provenance={"weights": "a", "heads": "c"}),
        "layers": replace(trace, layers=tuple("abcde")),
        "classes": replace(trace, classes=tuple("abcdefg")),
        "transforms": trace.product(),
    }
    for cause, other in others.items():
        with pytest.raises(ll.LayerlensError, match=f"other {cause}"):
            policy.exits(other)


def test_a_stale_policy_is_never_shown(large, tmp_path):
    save_policy(ll.plan(saved := large.save(tmp_path), accuracy=0.7), saved)
    tables = ll.tables.analyze(tmp_path, only="policies").tables
    assert tables["certified_exits"]["share"].sum() == pytest.approx(1)
    ll.Policy.load(tmp_path).save(tmp_path)
    assert (tmp_path / "tables/certified.parquet").exists()
    ll.plan(saved, accuracy=0.6).save(tmp_path)
    assert not list(tmp_path.glob("tables/certified*"))
    large.scaled().save(tmp_path, overwrite=True)
    assert "certified" not in ll.tables.analyze(tmp_path, only="policies").tables


@pytest.mark.parametrize(
    "goal", [{}, {"accuracy": 85}, {"accuracy": 0.5, "budget": 0.5}, {"accuracy": 0.5, "confidence": 95}]
)
def test_a_malformed_goal_is_refused(trace, goal):
    with pytest.raises(ll.LayerlensError, match="--"):
        ll.plan(trace, **goal)


@pytest.mark.parametrize(("cut_accuracy", "is_named"), [(0.81, True), (0.79, False)])
def test_a_cheap_cut_is_only_as_good_if_it_meets_the_goal(cut_accuracy, is_named):
    row = {
        "goal": "accuracy",
        "target": 0.8,
        "promise": "",
        "accuracy": 0.85,
        "full_accuracy": 0.9,
        "cost_unit": "MACs",
    }
    row |= {"planned_cost": 0.3, "cut_cost": 0.3, "cut_layer": 1, "cut_accuracy": cut_accuracy}
    tables = {"certified": pd.DataFrame([row]), "certified_exits": pd.DataFrame({"name": ["a", "b"]})}
    assert ("as good" in " ".join(certificate(tables))) == is_named
