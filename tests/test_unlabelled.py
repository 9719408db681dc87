"""Planning, tables and figures with some labels or none."""

import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.text import Text
from samples import synthetic_logits
from scipy.stats import binom

import layerlens as ll
from layerlens.cli import offline, planning
from layerlens.figures import writing
from layerlens.report.speed import describe_bench
from layerlens.report.verdicts import describe_plan
from layerlens.tables.certificate import best_plain_cut
from layerlens.tables.saving import save_policy
from layerlens.trace.attachments import Baseline

COSTS = [1, 2, 4, 7, 10]
NEEDS_LABELS = re.compile(r"accura|\b(right|wrong|error)(ly|s)?\b", re.IGNORECASE)


def unlabelled(samples=600, seed=0):
    return ll.Trace.from_logits(synthetic_logits(samples=samples, seed=seed)[0], cost=COSTS)


def at_exits(values, exits):
    return values[exits, np.arange(len(exits))]


def agreement(policy, trace, split=None):
    prediction = trace.readings(split).prediction
    return (at_exits(prediction, policy.exits(trace, split)) == prediction[-1]).mean()


@pytest.fixture(scope="module")
def population():
    return ll.Trace.from_logits(*synthetic_logits(samples=20_000), "test", COSTS)


@pytest.mark.parametrize(("count", "draws", "allowed"), [(400, 100, 10), (1300, 40, 5)])
def test_agreement_holds(population, count, draws, allowed):
    logits, random, achieved = population.logits(), np.random.default_rng(0), []
    for _ in range(draws):
        drawn = ll.Trace.from_logits(logits[:, random.integers(len(population), size=count)], None, "cal", COSTS)
        achieved.append(agreement(ll.plan(drawn, agreement=0.9), population))
    assert (np.array(achieved) < 0.9).sum() <= allowed
    assert np.mean(achieved) < 0.9 + 0.8 / count**0.5


@pytest.mark.parametrize("count", [400, 1600])
def test_a_drop_holds_when_only_the_easy_samples_have_labels(population, count):
    logits, random, drops = population.logits(), np.random.default_rng(0), []
    right = population.readings().label_rank == 0
    labels = np.where(right[1], population.labels, -1)
    for _ in range(40):
        rows = random.integers(len(population), size=count)
        policy = ll.plan(ll.Trace.from_logits(logits[:, rows], labels[rows], "cal", COSTS), max_drop=0.08)
        drops.append(right[-1].mean() - at_exits(right, policy.exits(population)).mean())
    assert (np.array(drops) > 0.08).sum() <= 5
    assert np.mean(drops) > 0.01
    assert "no label counted as lost" in policy.promise


def test_agreement_is_tested_on_every_sample_by_the_binomial_tail_and_ignores_labels(trace):
    policy = ll.plan(unlabelled(), agreement=0.9)
    assert ll.plan(trace, agreement=0.9).gates == policy.gates
    assert policy.samples == 300
    agreeing = round(300 * agreement(policy, trace, "cal"))
    assert binom.sf(agreeing - 1, 300, 0.9) <= 0.05 < binom.sf(agreeing - 5, 300, 0.9)


def test_each_goal_without_labels(tmp_path):
    trace = unlabelled()
    drop = ll.plan(trace, max_drop=0.1)
    assert drop.gates == ll.plan(trace, agreement=0.9).gates
    assert "at least 90% of the predictions agree with the full model" in drop.promise
    assert ll.Policy.load(drop.save(tmp_path)) == drop
    assert ll.plan(trace, agreement=0.9999).layers == ll.plan(trace, max_drop=0).layers == (4,)
    assert ll.plan(unlabelled(samples=2600), agreement=1).layers == (4,)
    low, high = (ll.plan(trace, budget=budget) for budget in (0.3, 0.6))
    assert low.expected_cost <= 0.3 < high.expected_cost <= 0.6
    assert agreement(low, trace) < agreement(high, trace)
    with pytest.raises(ll.LayerlensError, match="Use --agreement"):
        ll.plan(trace, accuracy=0.7)


def test_agreement_is_with_the_classifier_beside_the_last_probe():
    trace = unlabelled()
    last = trace.readings().prediction[-1]
    own = np.where(np.arange(len(trace)) % 5, last, (last + 1) % 7)
    trace = replace(trace, baseline=Baseline(own, np.ones(len(trace))))
    expected = (last == own)[trace.rows("test")].mean()
    assert ll.tables.layers(trace)["agreement"].iloc[-1] == pytest.approx(expected)
    assert ll.tables.policies(trace, policy="static")["agreement"].iloc[-1] == pytest.approx(expected)
    assert best_plain_cut(trace, policy := ll.plan(trace, agreement=0.95)) == policy.layers[-1] == 5


def test_tables_hold_the_literal_agreement():
    trace = unlabelled()
    readings, policy = trace.readings("test"), ll.plan(trace, agreement=0.8)
    agrees = readings.prediction == readings.prediction[-1]
    exits = [next((layer for layer in range(4) if sample[layer] >= 0.7), 4) for sample in readings.confidence.T]
    row = ll.tables.policies(trace, policy="confidence").query("threshold == 0.7")
    assert row["agreement"].item() == pytest.approx(at_exits(agrees, exits).mean())
    assert ll.tables.certified(trace, policy)["agreement"].item() == agreement(policy, trace, "test")
    decided = ll.tables.decisions(trace, k=2)["decision_layer"]
    assert ll.tables.decision_summary(trace, k=2)["agreement"].item() == at_exits(agrees, decided).mean()
    on_cal = trace.readings("cal").prediction
    assert best_plain_cut(trace, policy) == np.argmax((on_cal == on_cal[-1]).mean(axis=1) >= 0.8)
    assert best_plain_cut(trace, np.full(300, 2)) == 2


def test_a_model_that_cannot_be_cut_is_analysed_but_not_planned(trace):
    whole = replace(trace, provenance={"why_uncut": "It branches on its data."})
    with pytest.raises(ll.LayerlensError, match=r"cannot exit early.*It branches on its data"):
        ll.plan(whole, agreement=0.9)
    assert "certified" in set(ll.tables.targets(whole)["policy"])


@pytest.mark.parametrize("one_source", [False, True])
def test_the_verdict_gives_both_measures_and_says_when_cal_may_have_trained_the_model(trace, tmp_path, one_source):
    saved = replace(trace, provenance={"cal_from_one_source": one_source}).save(tmp_path)
    verdict = " ".join(describe_plan(save_policy(ll.plan(saved, agreement=0.9), saved)).split())
    assert "agreement with the full model is" in verdict
    assert "accuracy is" in verdict
    assert ("new to the model" in verdict) == one_source


@pytest.mark.parametrize("accuracy", [None, 0.5])
def test_bench_shows_accuracy_only_where_it_was_measured(accuracy):
    each = {"accuracy": accuracy, "agreement": 0.975, "throughput": 9.0}
    each |= {f"latency_{name}_ms": 1.0 for name in ("mean", "median", "p95")}
    result = {prefix + key: value for prefix in ("", "full_", "cut_") for key, value in each.items()}
    result |= dict.fromkeys(("cut_layer", "batch_size", "speedup", "predicted_speedup", "latency_speedup"), 2)
    result |= {"audit": 0, "audit_alarms": 0}
    text = describe_bench(
        result
        | {"policy": "certified", "full_model": "", "samples": 9, "device": "cpu"}
        | dict.fromkeys(("audit", "audit_alarms"), 0)
    )
    assert (text.count("97.5%"), "accuracy" in text) == (3, accuracy is not None)


def test_nothing_is_called_accuracy_without_labels(tmp_path, capsys, monkeypatch):
    texts, freeze = [], writing._freeze_layout

    def reading(figure):
        texts.extend(text.get_text() for text in figure.findobj(Text))
        freeze(figure)

    monkeypatch.setattr(writing, "_freeze_layout", reading)
    unlabelled().save(run := tmp_path / "run")
    unlabelled(seed=1).save(other := tmp_path / "other")
    planning.plan(run, budget=0.5)
    planning.plan(run, max_drop=0.1)
    offline.analyze([run])
    offline.analyze([run, other])
    texts.append(capsys.readouterr().out.replace(str(tmp_path), ""))
    (drawn,) = ll.figures.regenerate(run, formats=["png"])
    assert {"agreement", "decisions", "flips", "frontier", "target_against_achieved"} <= set(drawn.figures)
    assert {"accuracy", "exits_by_class"} <= set(drawn.missing["labels"])
    texts += [file.read_text() for file in drawn.folder.glob("table_*")]
    report = re.sub(r"<style>.*?</style>|base64,[^\"]*", "", (drawn.folder / "report.html").read_text(), flags=re.S)
    texts = [re.sub(r"drop\s+in\s+accuracy\s+is", "", text) for text in (*texts, report)]
    assert [line for text in texts for line in text.splitlines() if NEEDS_LABELS.search(line)] == []
    assert "Agreement with the full model" in texts
