"""A model that is no better than guessing is called out first, and nothing about it is certified."""

from dataclasses import replace

import numpy as np
import pytest
from samples import synthetic_logits

import layerlens as ll
from layerlens.analysis.chance import is_at_chance
from layerlens.report.summary import chance_warning, summarise
from layerlens.trace.attachments import Baseline


def share_called_out(count, shares, skill, rename=None):
    """Of 200 models that know the label with probability `skill`, and otherwise guess any class."""
    random, called = np.random.default_rng(0), []
    for _ in range(200):
        labels = random.choice(len(shares), count, p=np.divide(shares, sum(shares)))
        prediction = np.where(random.random(count) < skill, labels, random.integers(len(shares), size=count))
        called.append(is_at_chance(prediction if rename is None else np.take(rename, prediction), labels))
    return np.mean(called)


@pytest.mark.parametrize(
    ("count", "shares", "skill", "rename"),
    [
        (5000, [1, 1], 0, None),
        (5000, [88, 12], 0, None),
        (256, [1] * 1000, 0, None),
        (64, [1] * 10, 0, None),
        (300, [88, 12], 1, [0, 0]),
        (5000, [995, 5], 1, [0, 0]),
        (40, [1, 1], 0.9, [1, 0]),
        (600, [1] * 12, 0.9, [0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 2, 3]),
        (40, [1, 0], 1, [1, 0]),
    ],
    ids=["coin", "imbalanced", "wide", "one batch", "constant", "rare", "swapped", "text order", "never right"],
)
def test_guesses_and_other_class_orders_are_called_out(count, shares, skill, rename):
    assert share_called_out(count, shares, skill, rename) >= 0.98


@pytest.mark.parametrize(
    ("count", "shares", "skill"),
    [
        (20, [1, 1], 0.6),
        (20, [88, 12], 0.6),
        (20, [1] * 1000, 0.5),
        (3, [1, 1], 0),
        (5000, [1, 1], 0.15),
        (5000, [1] * 1000, 0.03),
        (1000, [1] * 100, 0.1),
        (1000, [997, 3], 0.6),
        (5000, [95, 5], 0.4),
        (256, [1, 0, 0], 0.5),
    ],
)
def test_a_weak_model_or_a_small_sample_is_not(count, shares, skill):
    assert share_called_out(count, shares, skill) == 0


def test_unlabelled_samples_are_left_out():
    labels = np.concatenate([np.arange(20) % 2, np.full(5000, -1)])
    assert not is_at_chance(np.maximum(labels, 0), labels)
    assert not is_at_chance(np.zeros(5000, int), np.full(5000, -1))


def broken(cause):
    logits, labels = synthetic_logits()
    split, shuffled = np.tile(["cal", "test"], 300), np.random.default_rng(0).permutation(labels)
    if cause == "constant":
        return ll.Trace.from_logits(logits[..., :2] + [50, 0], (np.arange(600) % 25 < 3).astype(int))
    if cause == "classifier":
        return replace(ll.Trace.from_logits(logits, labels), baseline=Baseline(shuffled, np.ones(600)))
    wrong = {
        "shuffled": shuffled,
        "class order": np.take([0, 1, 3, 4, 5, 6, 2], labels),
        "test alone": np.where(split == "test", shuffled, labels),
    }
    return ll.Trace.from_logits(logits, wrong[cause], split)


@pytest.mark.parametrize("cause", ["constant", "classifier", "shuffled", "class order", "test alone"])
def test_the_summary_opens_with_it_and_nothing_is_certified(cause, tmp_path):
    trace = broken(cause).save(tmp_path)
    for goal in ({"accuracy": 0.05}, {"max_drop": 0.01}, {"budget": 0.9}):
        with pytest.raises(ll.NotCertified, match=r"at chance.*labels.*class order.*preprocessing"):
            ll.plan(trace, **goal)
    analysis = ll.tables.analyze(trace, only="policies")
    subject = "model's own classifier" if cause == "classifier" else "last layer"
    assert summarise(trace, analysis).startswith(f"WARNING: The {subject} is at chance")
    assert "certified" not in set(analysis.tables["targets"]["policy"])


def test_the_report_opens_with_it_and_shows_no_earlier_promise(trace, tmp_path):
    saved = broken("shuffled").save(tmp_path)
    policy = ll.plan(trace, accuracy=0.5)
    replace(policy, bound_to=policy.bound_to | {"trace": saved.id}).save(tmp_path)
    assert "certified" not in ll.tables.analyze(saved, only="policies").tables
    page = (ll.figures.regenerate(tmp_path, formats=["png"])[0].folder / "report.html").read_text()
    assert page.index("is at chance") < page.index("Findings")
    assert chance_warning(trace) is None
