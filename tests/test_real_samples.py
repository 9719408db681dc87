"""The certificate on samples that repeat, classes that are rare, and layers that get worse."""

from dataclasses import replace

import numpy as np
import pytest
from samples import synthetic_logits

import layerlens as ll
from layerlens.analysis.gate import gate_features
from layerlens.planning import choosing_rows
from layerlens.planning.goals import Goal
from layerlens.planning.scoring import features_at
from layerlens.tables.certificate import best_plain_cut


def answers(policy, trace):
    exits = policy.exits(trace)
    return trace.readings().prediction[exits, np.arange(len(exits))]


def with_a_tumour(samples, share=0.005):
    """Only the last of three layers finds the rare class, and the others are sure that it is not there."""
    random = np.random.default_rng(0)
    labels = np.where(random.random(samples) < share, 2, random.integers(2, size=samples))
    seen = np.where(labels == 2, 0, labels)
    logits = random.normal(size=(3, samples, 3)) + 8 * np.eye(3)[[seen, seen, labels]]
    return ll.Trace.from_logits(logits, labels, "cal", classes=["a", "b", "tumour"])


@pytest.mark.parametrize("told", [True, False], ids=["groups", "copies"])
def test_repeated_samples_count_once(told):
    logits, labels = synthetic_logits(samples=20_000)
    population, random, misses = ll.Trace.from_logits(logits, labels, "test"), np.random.default_rng(0), 0
    for _ in range(40):
        rows = random.choice(len(labels), 400, replace=False).repeat(10)
        frames = logits[:, rows] + told * random.normal(0, 0.01, (5, 4000, 7)).astype(np.float32)
        policy = ll.plan(ll.Trace.from_logits(frames, labels[rows], "cal", groups=rows if told else None), accuracy=0.7)
        misses += (answers(policy, population) == labels).mean() < 0.7
    assert misses <= 5
    assert (policy.cal_samples, policy.draws, policy.samples) == (4000, 400, 400)
    assert "counts once" in policy.promise


@pytest.mark.parametrize("samples", [1400, 5000])
@pytest.mark.parametrize("goal", [{"max_drop": 0.02}, {"accuracy": 0.97}, {"agreement": 0.97}], ids=str)
def test_a_rare_class_is_not_given_up_unless_the_user_says_so(samples, goal):
    trace = with_a_tumour(samples, 0.005 if samples == 5000 else 0.008)
    policy, tumour = ll.plan(trace, **goal), trace.labels == 2
    assert (answers(policy, trace)[tumour] == 2).mean() >= 0.5
    assert policy.guarded_class == "tumour"
    assert "'tumour'" in policy.notes[0]
    unguarded = ll.plan(trace, **goal, class_drop=1)
    assert (unguarded.layers, unguarded.notes) == ((0,), [])
    cuts = [best_plain_cut(trace, each) for each in (policy, replace(policy, class_drop=0.3), unguarded)]
    assert cuts == [2, 2, 0]


def test_a_budget_names_the_class_that_it_gives_up():
    trace = with_a_tumour(5000)
    assert ll.plan(trace, budget=0.4).lost_class == "tumour"
    assert ll.plan(trace, budget=1).lost_class is None
    with pytest.raises(ll.LayerlensError, match="--budget already"):
        ll.plan(trace, budget=0.5, class_drop=0.1)


@pytest.mark.parametrize("goal", [{"max_drop": 0.2}, {"accuracy": 0.5}, {"agreement": 0.6}], ids=str)
def test_a_class_drop_holds_in_every_class(goal):
    logits, labels = synthetic_logits(samples=30_000, classes=3)
    logits[:-1, :, 2] -= 2
    trace = ll.Trace.from_logits(logits, labels, np.where(np.arange(30_000) < 4000, "cal", "test"))
    full = trace.readings().prediction[-1]
    truth = full if "agreement" in goal else labels

    def worst_drop(policy):
        lost = (full == truth).astype(int) - (answers(policy, trace) == truth)
        return max(lost[truth == label].mean() for label in range(3))

    policy = ll.plan(trace, **goal, class_drop=0.1)
    assert 0.04 < worst_drop(policy) <= 0.1 < worst_drop(ll.plan(trace, **goal))
    assert "class" in policy.promise.split("confidence")[1].replace("classifier", "")


@pytest.mark.parametrize("goal", [{"max_drop": 0.01}, {"accuracy": 0.9}], ids=str)
def test_a_class_too_small_for_its_drop_is_named_and_nothing_leaves(goal, tmp_path):
    policy = ll.plan(with_a_tumour(5000), **goal, class_drop=0.05)
    assert (policy.layers, policy.small_classes) == ((2,), ("tumour",))
    assert ll.Policy.load(policy.save(tmp_path)) == policy


@pytest.mark.parametrize("samples", [400, 4000])
def test_the_best_exit_need_not_be_the_last(samples):
    random = np.random.default_rng(0)
    labels = random.integers(5, size=samples)
    is_right = random.random((3, samples)) < [[0.27], [0.82], [0.43]]
    predicted = np.where(is_right, labels, (labels + random.integers(1, 5, (3, samples))) % 5)
    trace = ll.Trace.from_predictions(predicted, random.uniform(0.3, 1, (3, samples)), labels, "cal")
    assert (answers(ll.plan(trace, accuracy=0.7), trace) == labels).mean() > 0.7
    assert (answers(ll.plan(trace, budget=1), trace) == labels).mean() > 0.79
    with pytest.raises(ll.NotCertified) as refusal:
        ll.plan(trace, accuracy=0.9)
    assert 0.74 < ll.plan(trace, accuracy=refusal.value.best).goal.value < 0.82


@pytest.mark.parametrize("samples", [600, 3000])
def test_temperatures_do_not_see_the_samples_that_certify(samples):
    logits, labels = synthetic_logits(samples=samples)
    trace = ll.Trace.from_logits(logits, labels, "cal")
    certifies = ~np.isin(np.arange(samples), choosing_rows(trace.scaled(), Goal("agreement", 0.9, 0.95), 0))
    # Agreement reads no label, so those of the certifying samples could only act through the temperatures.
    spoilt = certifies & (np.arange(samples) % 2 == 0)
    other = ll.Trace.from_logits(logits, np.where(spoilt, (labels + 1) % 7, labels), "cal")
    assert other.temperatures()[-1].temperature > 1.5 * trace.temperatures()[-1].temperature
    exits = [ll.plan(each.scaled(), agreement=0.9).exits(each.scaled()) for each in (trace, other)]
    assert len(set(exits[0])) > 2
    assert (exits[0] == exits[1]).mean() > 0.995


def test_other_calibrators_that_saw_them_are_refused(trace):
    for calibrated in (trace.calibrated("vector"), trace.scaled().ensemble()):
        with pytest.raises(ll.LayerlensError, match="before it was calibrated"):
            ll.plan(calibrated, accuracy=0.6)
        assert "certified" not in set(ll.tables.targets(calibrated)["policy"])


def test_a_deep_model_is_planned_on_a_shortlist_with_the_features_that_the_runtime_computes():
    trace = ll.Trace.from_logits(*synthetic_logits(layers=60, samples=1600), "cal")
    readings = trace.readings()
    literal = [gate_features(readings.select(np.s_[: at + 1])) for at in range(60)]
    np.testing.assert_allclose(list(features_at(readings, range(60))), literal, atol=1e-12)
    policy = ll.plan(trace, accuracy=0.7)
    assert 2 < len(policy.layers) <= 25
    assert policy.expected_cost < 0.7


def test_the_tables_say_what_limited_the_plan():
    logits, labels = synthetic_logits(samples=1200)
    trace = ll.Trace.from_logits(logits, labels, groups=np.arange(1200) // 2)
    row = ll.tables.certified(trace, ll.plan(trace, accuracy=0.6)).iloc[0]
    assert (row["cal_samples"], row["draws"]) == (600, 300)
    assert row["notes"].startswith("The 600 calibration samples are 300 independent draws.")
    targets = ll.tables.targets(trace)
    assert (targets["promise"].str.startswith("With 95%") == (targets["policy"] == "certified")).all()
