"""Mean costs weigh each sample by its length."""

from dataclasses import replace

import numpy as np
import pytest
from samples import synthetic_logits

import layerlens as ll

COSTS = [1, 2, 4, 7, 10]


def hard_ones_long(logits, split=None):
    trace = ll.Trace.from_logits(logits, None, split, COSTS)
    return replace(trace, lengths=np.where(trace.readings().confidence[0] < 0.55, 40, 8))


def literal_cost(trace, exits, split=None):
    lengths = trace.lengths[trace.rows(split)]
    return sum(length * COSTS[layer] for length, layer in zip(lengths, exits, strict=True)) / sum(lengths * COSTS[-1])


def test_every_mean_cost_is_the_literal_one(arrays):
    trace = hard_ones_long(arrays[0])
    confidence = trace.readings("test").confidence
    exits = [next((layer for layer in range(4) if sample[layer] >= 0.7), 4) for sample in confidence.T]
    row = ll.tables.policies(trace, policy="confidence").query("threshold == 0.7")
    assert row["cost"].item() == pytest.approx(literal_cost(trace, exits, "test"))
    assert row["mean_layers"].item() == pytest.approx(np.mean(exits) + 1)
    policy = ll.plan(trace, agreement=0.8)
    assert policy.expected_cost == pytest.approx(literal_cost(trace, policy.exits(trace, "cal"), "cal"))
    certified = ll.tables.certified(trace, policy).iloc[0]
    expected = literal_cost(trace, policy.exits(trace, "test"), "test")
    assert [certified["cost"], certified["planned_cost"]] == pytest.approx([expected, expected])


@pytest.mark.parametrize("count", [500, 1600])
def test_a_budget_holds_when_the_samples_that_stay_are_long(count):
    logits, random = synthetic_logits(samples=10_000)[0], np.random.default_rng(0)
    population, spent = hard_ones_long(logits), []
    for _ in range(20):
        policy = ll.plan(hard_ones_long(logits[:, random.integers(10_000, size=count)], "cal"), budget=0.4)
        spent.append(literal_cost(population, policy.exits(population)))
    assert (np.array(spent) > 0.4).sum() <= 3
    assert np.mean(spent) > 0.34


def test_lengths_are_stored_kept_by_transforms_and_part_of_the_id(arrays, tmp_path):
    trace = hard_ones_long(arrays[0])
    saved, plain = trace.save(tmp_path / "a"), replace(trace, lengths=None).save(tmp_path / "b")
    np.testing.assert_array_equal(saved.ensemble().lengths, trace.lengths)
    assert (plain.lengths, plain.id == saved.id) == (None, False)
    for wrong in (trace.lengths[1:], 0 * trace.lengths):
        with pytest.raises(ll.LayerlensError, match="one number above 0"):
            replace(trace, lengths=wrong)
