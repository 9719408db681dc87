import numpy as np
import pandas as pd
import pytest
from samples import synthetic_logits
from scipy import stats

import layerlens as ll
from layerlens.analysis import avcs, conformal_threshold, seeding
from layerlens.analysis.gamma import STRIDE, gamma
from layerlens.sets import SET_METHODS


@pytest.mark.parametrize(("count", "alpha", "expected"), [(19, 0.1, 18), (9, 0.7, 3), (8, 0.1, np.inf)])
def test_the_conformal_rank_is_exact(count, alpha, expected):
    assert conformal_threshold(range(1, count + 1), alpha) == expected


@pytest.mark.parametrize("shape", [1, 2.5, 300])
def test_keyed_draws_have_their_distributions(shape):
    keys = seeding.sample_keys(np.arange(50_000), 0, "test")
    drawn = gamma(np.full(400_000, shape), np.arange(400_000, dtype=np.uint32) * STRIDE)
    assert abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 0.005
    assert stats.kstest(drawn, stats.gamma(shape).cdf).pvalue > 0.001
    assert stats.kstest(seeding.normal(keys), "norm").pvalue > 0.001


def test_avcs_keeps_each_class_as_often_as_explicit_dirichlet_draws():
    logits, taus, count = (np.array([[1.2, 1.0, 6, 0.5, 3], [1.6, 5, 2, 4, 1.4], [1, 1, 9, 2, 2]]), [1, 1.5, 1], 20_000)
    ratio, kept, random = np.ones((count, 5)), [np.ones((count, 5), bool)], np.random.default_rng(0)
    for row, tau in zip(logits, taus, strict=True):
        inside = row >= tau
        ratio[:, inside] *= row[inside] / row[inside].sum() / random.dirichlet(row[inside], count)
        kept.append(kept[-1] & inside & (ratio <= 1 / 0.3))
    keys = seeding.sample_keys(np.arange(count), 0, "test")
    ours = avcs.members(np.tile(logits[:, None], (1, count, 1)).astype(np.float32), keys, 0, taus, 0.3)
    np.testing.assert_allclose(ours.mean(axis=1), np.mean(kept[1:], axis=1), atol=0.015)


def test_avcs_shifts_low_logits_and_raises_thresholds_on_high_ones(arrays):
    low, high = (
        ll.prediction_sets(ll.Trace.from_logits(arrays[0] + offset, arrays[1]), "avcs") for offset in (-10, 10)
    )
    assert low.settings["shift"] > 5
    assert (high.settings["shift"], high.settings["tau"][0] > 5) == (0, True)


def test_mean_coverage_over_resplits():
    logits, labels = synthetic_logits(samples=1000)
    tables = [ll.tables.sets(ll.Trace.from_logits(logits, labels, seed=seed), alpha=0.1) for seed in range(60)]
    coverage = pd.concat(tables).groupby(["method", "layer"])["coverage"].mean()
    assert coverage["nested", 4] == pytest.approx(0.9, abs=0.008)
    assert coverage["nested"].is_monotonic_decreasing
    assert coverage["raps"].to_numpy() == pytest.approx(0.9, abs=0.008)
    assert coverage["avcs"].min() > 0.885
    assert coverage["raps-intersected", 4] < 0.85


@pytest.mark.parametrize("method", SET_METHODS)
def test_the_sets_themselves_match_their_statistics(arrays, method):
    names = list("abcdefg")
    trace = ll.Trace.from_logits(*arrays, classes=names)
    sets, table = ll.prediction_sets(trace, method), ll.tables.sets(trace, method=method)
    frame, mask = sets.frame(), sets.mask()
    covered = pd.Series([row.label in row.classes for row in frame.itertuples()]).groupby(frame["layer"]).mean()
    np.testing.assert_allclose(covered, table["coverage"])
    np.testing.assert_allclose(mask.sum(axis=2).mean(axis=1), table["size"])
    assert (mask[1:] <= mask[:-1]).all() == (table["consistency"] == 1).all() == (method != "raps")
    one = frame["sample_id"].iloc[40]
    assert sets.frame(one)["classes"].tolist() == frame.loc[frame["sample_id"] == one, "classes"].tolist()


@pytest.mark.parametrize("method", SET_METHODS)
def test_test_labels_play_no_part_in_fitting(arrays, trace, method):
    other = ll.Trace.from_logits(arrays[0], np.where(trace.split == "test", 0, arrays[1]))
    assert ll.prediction_sets(other, method).settings == ll.prediction_sets(trace, method).settings


def test_too_few_calibration_samples_get_the_reason():
    with pytest.raises(ll.NotApplicable, match="needs 19 labelled `cal` samples, and there are 10"):
        ll.tables.sets(ll.Trace.from_logits(*synthetic_logits(samples=20)))


def test_an_unknown_sample_is_named(trace):
    with pytest.raises(ll.LayerlensError, match="no sample 9999"):
        ll.prediction_sets(trace).frame([9999])
