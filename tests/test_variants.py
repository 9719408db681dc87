"""One certificate over several forms of a model, as the export asks for it."""

from dataclasses import replace

import numpy as np
import pytest
from samples import synthetic_logits

import layerlens as ll
from layerlens.analysis import Costs
from layerlens.planning import certify_among, choosing_rows, forecast_cost, passes_again
from layerlens.planning.goals import Goal

GOALS = [Goal("agreement", 0.9, 0.95), Goal("max_drop", 0.05, 0.95), Goal("accuracy", 0.7, 0.95)]


def timed(logits, labels, seconds):
    """With readings only."""
    read = ll.Trace.from_logits(logits, labels, "cal")
    times = Costs((seconds / 5,) * 5, (seconds / 500,) * 4 + (0,), seconds, "seconds")
    return replace(read, blocks=(), known_readings=read.readings, times=times)


def pair(samples, noise, seed=0):
    logits, labels = synthetic_logits(samples=samples, seed=seed)
    rounded = logits + np.random.default_rng(seed).normal(0, noise, logits.shape).astype(np.float32)
    return timed(logits, labels, 4e-3), timed(rounded, labels, 1e-3)


def answers(policy, variant):
    exits = policy.exits(variant)
    return variant.readings().prediction[exits, np.arange(len(exits))], exits


@pytest.mark.parametrize("samples", [1000, 4000])
@pytest.mark.parametrize("goal", GOALS, ids=lambda goal: goal.kind)
def test_a_faithful_variant_is_chosen_and_a_broken_one_is_not(samples, goal):
    exact, faithful = pair(samples, 0.05)
    chosen, policy = certify_among([exact, faithful], goal, None, 0)
    assert chosen == 1
    assert policy.expected_cost < 0.24
    assert passes_again(policy, exact, *answers(policy, faithful))

    _, broken = pair(samples, 3)
    assert not passes_again(policy, exact, *answers(policy, broken))
    chosen, policy = certify_among([exact, broken], goal, None, 0)
    assert chosen == 0
    assert passes_again(policy, exact, *answers(policy, exact))
    if samples == 4000:
        assert policy == certify_among([exact], goal, None, 0)[1]


@pytest.mark.parametrize("samples", [1000, 4000])
def test_only_the_exact_model_agrees_by_definition(samples):
    exact, variant = pair(samples, 0)
    chosen, policy = certify_among([exact, variant], Goal("agreement", 1, 0.95), None, 0)
    assert (chosen, policy.layers, policy.expected_cost) == (0, (4,), 1)
    assert passes_again(policy, exact, *answers(policy, exact))


@pytest.mark.parametrize("samples", [1000, 4000])
def test_a_budget_is_a_fraction_of_the_exact_model(samples):
    exact, variant = pair(samples, 0.3)
    chosen, policy = certify_among([exact, variant], Goal("budget", 0.15, 0.95), None, 0)
    assert chosen == 1
    assert 0.13 < policy.expected_cost <= 0.15


@pytest.mark.parametrize("samples", [500, 1300])
def test_the_promise_covers_the_loss_of_the_variant_and_of_its_exits_together(samples):
    exact, variant = pair(30_000, 0.25)
    random, agreements, chosen_ones = np.random.default_rng(0), [], []
    for _ in range(30):
        drawn = np.isin(np.arange(len(exact)), random.choice(len(exact), samples, replace=False))
        chosen, policy = certify_among([exact.subset(drawn), variant.subset(drawn)], GOALS[0], None, 0)
        prediction, _ = answers(policy, [exact, variant][chosen])
        agreements.append((prediction == exact.readings().prediction[-1]).mean())
        chosen_ones.append(chosen)
    assert np.mean(chosen_ones) > 0.9
    assert np.sum(np.array(agreements) < 0.9) <= 4
    assert np.mean(agreements) < 0.93


def test_the_audits_bound_is_against_the_variants_own_last_exit():
    exact, variant = pair(4000, 0.25)
    _, policy = certify_among([exact, variant], GOALS[0], None, 0)
    differs = (answers(policy, variant)[0] != variant.readings().prediction[-1]).mean()
    assert differs < policy.disagreement_bound < differs + 0.02


def test_a_forecast_reads_only_the_rows_that_choose():
    exact, variant = pair(4000, 0.05)
    rows = choosing_rows(exact, GOALS[0], 0)
    assert len(rows) == 1000
    forecast = forecast_cost(exact, variant, GOALS[0], None, 0)
    assert forecast_cost(exact, variant.subset(np.isin(np.arange(4000), rows)), GOALS[0], None, 0) == forecast
    assert forecast == pytest.approx(certify_among([exact, variant], GOALS[0], None, 0)[1].expected_cost * 4e-3, 0.15)
    assert forecast_cost(exact, pair(4000, 3)[1], GOALS[0], None, 0) == np.inf
    assert forecast_cost(exact, exact, Goal("agreement", 1, 0.95), None, 0) <= 4e-3
    assert not len(choosing_rows(pair(1000, 0)[0], GOALS[0], 0))
