import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import layerlens as ll
from layerlens.planning import Audit, AuditAlarm


def serve(audit, rate, samples, random, batch=64):
    for _ in range(samples // batch):
        audit.observe(random.random(audit.pick(batch).sum()) < rate)


def test_the_evidence_is_that_of_the_formula_however_the_samples_are_batched():
    differs, audit, sums = np.random.default_rng(0).random(300) < 0.06, Audit(0.035), np.zeros(3)
    shifted = 0.035 + 0.965 * np.array([0.03, 0.1, 0.3])
    for batch in np.split(differs, [1, 2, 9, 9, 100]):
        audit.observe(batch)
        for x in batch:
            sums = np.maximum(sums, 0) + np.log(shifted / 0.035 if x else (1 - shifted) / 0.965)
        assert audit.evidence == pytest.approx(np.exp(sums).mean())
    assert (audit.audited, audit.disagreements) == (300, differs.sum())


def test_a_stream_at_the_bound_raises_no_alarm_and_few_more_audits():
    audit = Audit(0.035)
    serve(audit, 0.035, 300_000, np.random.default_rng(0))
    assert (audit.alarms, audit.first_alarm) == (0, None)
    assert 0.019 < audit.audited / audit.samples < 0.027


def test_it_warns_once_falls_back_and_returns_when_the_data_does():
    audit, random = Audit(0.035), np.random.default_rng(0)
    with pytest.warns(AuditAlarm, match="promise no longer holds") as caught:
        serve(audit, 0.2, 20_000, random)
    assert (len(caught), audit.alarms, audit.fallen_back) == (1, 1, True)
    assert audit.first_alarm < 1500
    assert audit.pick(5).all()
    serve(audit, 0.02, 5000, random)
    assert not audit.fallen_back
    first = audit.first_alarm
    with warnings.catch_warnings(action="error"):
        serve(audit, 0.5, 3000, random)
    assert (audit.alarms, audit.fallen_back, audit.first_alarm) == (2, True, first)


def test_picks_follow_the_seed_and_survive_pickling():
    audit = Audit(0.1, seed=3)
    first = audit.pick(700)
    rest = pickle.loads(pickle.dumps(audit)).pick(300)
    np.testing.assert_array_equal(np.concatenate([first, rest]), Audit(0.1, seed=3).pick(1000))
    assert (first != Audit(0.1, seed=4).pick(700)).any()


def test_threads_lose_no_count():
    audit = Audit(0.5, share=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: serve(audit, 0.1, 3200, np.random.default_rng(seed), 8), range(4)))
    assert audit.samples == audit.audited == 12_800


@pytest.mark.parametrize("arguments", [(0.1, 2), (0.1, -0.1), (0.1, True), (5, 0.02), (float("nan"), 0.02)])
def test_shares_are_fractions(arguments):
    with pytest.raises(ll.LayerlensError, match="fraction from 0 to 1"):
        Audit(*arguments)
