import literal
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from layerlens import LayerlensError
from layerlens.analysis import Bootstrap, Ranking, classwise_ece, debiased_ece, ece, estimate_ece, smooth_ece, top_label

seeds = st.integers(0, 2**16)


def outcomes(random, samples, power=1.0, shape=(2, 2)):
    """With `power` 1 they are calibrated."""
    confidence = random.beta(*shape, samples)
    return confidence, random.random(samples) < confidence**power


@pytest.mark.parametrize("classes", [2, 29, 30, 63, 64])
@pytest.mark.parametrize("shift", [0, -8, -20, 500])
def test_the_top_label_is_the_same_on_every_path(classes, shift):
    random = np.random.default_rng(0)
    logits = (random.normal(0, 3, (9000, classes)).round(1) + shift).astype(np.float32)
    logits[:, 1:][random.random((9000, classes - 1)) < 0.1] = -np.inf
    logits[0], logits[0, 0], logits[0, -1] = -1, -0.0, 0.0
    prediction, confidence = top_label(logits)
    np.testing.assert_array_equal(prediction, logits.argmax(axis=1))
    np.testing.assert_allclose(confidence, softmax(logits.astype(float), axis=1).max(axis=1), rtol=2e-6)


@pytest.mark.parametrize("classes", [5, 37, 70])
@pytest.mark.parametrize("broken", [np.nan, -np.nan, np.inf])
def test_a_broken_row_is_named_on_every_path(classes, broken):
    logits = np.ones((9000, classes), np.float32)
    logits[8000, 3] = broken
    with pytest.raises(LayerlensError, match="sample 8000 "):
        top_label(logits)


@given(seeds, st.sampled_from([2, 7, 60]), st.sampled_from([1, 4, 15]))
def test_classwise_ece_follows_its_equation(seed, classes, bins):
    random = np.random.default_rng(seed)
    logits, labels = random.normal(0, 3, (50, classes)), random.integers(-1, classes, size=50)
    logits[::3, 1] = -np.inf
    known = labels >= 0
    each = [literal.ece(p, labels[known] == k, bins) for k, p in enumerate(softmax(logits[known], axis=1).T)]
    assert classwise_ece(logits, labels, bins) == pytest.approx(np.mean(each), abs=1e-6)


@given(seeds, st.sampled_from([1, 5, 12]))
def test_debiased_ece_follows_its_equation(seed, bins):
    confidence, correct = outcomes(np.random.default_rng(seed), 120, power=2)
    total = 0
    for rows in np.split(np.argsort(confidence), bins):
        accuracy = correct[rows].mean()
        total += ((confidence[rows].mean() - accuracy) ** 2 - accuracy * (1 - accuracy) / (len(rows) - 1)) / bins
    assert debiased_ece(confidence, correct, bins) == pytest.approx(np.sqrt(max(0, total)))


@pytest.mark.parametrize(("power", "shape"), [(1, (2, 2)), (1.5, (2, 2)), (1, (5, 0.1)), (9, (5, 0.1))])
def test_smooth_ece_is_the_error_at_a_width_equal_to_itself(power, shape):
    confidence, correct = outcomes(np.random.default_rng(0), 150, power, shape)
    grid = (np.arange(800)[:, None] + 0.5) / 800

    def error(width):
        kernel = sum(norm.pdf(grid, shift + sign * confidence, width) for shift in (-2, 0, 2) for sign in (-1, 1))
        return np.abs(kernel @ (correct - confidence)).mean() / len(correct)

    assert smooth_ece(confidence, correct) == pytest.approx(brentq(lambda w: error(w) - w, 0.003, 0.6), abs=2e-5)


def test_smooth_ece_at_the_ends():
    assert [smooth_ece([1, 1], right) for right in ([1, 1], [1, 0], [0, 0])] == pytest.approx([0, 0.5, 1], abs=1e-6)


@given(seeds, st.sampled_from([1, 8]))
def test_aurc_and_auroc_follow_their_equations_with_ties(seed, decimals):
    confidence, correct = outcomes(np.random.default_rng(seed), 60)
    confidence = confidence.round(decimals)
    shared = [1 - correct[confidence == level].mean() for level in sorted(confidence, reverse=True)]
    ranking = Ranking(confidence, correct)
    assert ranking.aurc == pytest.approx(np.mean([np.mean(shared[:k]) for k in range(1, 61)]))
    assert ranking.auroc == pytest.approx(roc_auc_score(correct, confidence))
    assert ranking.best_aurc == pytest.approx(Ranking(correct * 1.0, correct).aurc)


def test_votes_that_tie_still_tie_after_a_softmax():
    random = np.random.default_rng(0)
    votes = random.multinomial(10, [0.5, 0.2, 0.2, 0.1], 500) + 1
    correct = random.random(500) < votes.max(axis=1) / 14
    confidence = top_label(np.log(votes / 14).astype(np.float32))[1]
    assert Ranking(confidence, correct).auroc == pytest.approx(roc_auc_score(correct, votes.max(axis=1)))


@pytest.mark.parametrize("decimals", [1, 8])
@pytest.mark.parametrize("area", ["aurc", "auroc"])
def test_influences_predict_what_a_resample_does(area, decimals):
    random = np.random.default_rng(0)
    confidence, correct = outcomes(random, 2000)
    confidence = confidence.round(decimals)
    influence = getattr(Ranking(confidence, correct), f"{area}_influence")()
    resamples = random.integers(2000, size=(60, 2000))
    moved = np.array([getattr(Ranking(confidence[rows], correct[rows]), area) for rows in resamples])
    assert np.std(moved - influence[resamples].mean(axis=1)) < 0.1 * np.std(moved)


@pytest.mark.parametrize(("samples", "copies"), [(300, 1), (5000, 1), (300, 10)])
def test_the_bootstrap_gives_the_standard_error_of_the_independent_draws(samples, copies):
    values = np.random.default_rng(0).exponential(size=samples)
    low, high = Bootstrap(np.arange(samples * copies), np.arange(samples).repeat(copies)).interval(
        values.repeat(copies)
    )
    assert high - low == pytest.approx(2 * 1.96 * values.std() / np.sqrt(samples), rel=0.12)
    assert low < values.mean() < high


def test_the_bootstrap_follows_its_seed_and_not_the_order_of_rows():
    random = np.random.default_rng(0)
    values, units, ids, order = (
        random.random(900),
        random.integers(800, size=900),
        np.arange(900),
        random.permutation(900),
    )
    interval = Bootstrap(ids, units).interval(values)
    np.testing.assert_allclose(Bootstrap(ids[order], 5000 - units[order]).interval(values[order]), interval)
    assert Bootstrap(ids, units, seed=1).interval(values) != interval


def test_a_few_samples_without_a_mistake_prove_nothing():
    assert estimate_ece([0.95] * 20, [1] * 20).low == 0
    assert estimate_ece([1.0] * 20, [1] * 20).high == pytest.approx(0.15)


def test_one_group_has_no_interval_and_no_floor():
    estimate = estimate_ece([0.9, 0.6, 0.9], [1, 0, 0], groups=["a"] * 3)
    assert estimate.ece == pytest.approx(1.4 / 3)
    assert np.isnan(estimate[1:]).all()


@pytest.mark.parametrize(("samples", "shape", "bins"), [(60, (2, 2), 15), (500, (5, 0.1), 15), (300, (0.3, 0.3), 1)])
def test_the_floor_is_that_of_drawing_every_sample(samples, shape, bins):
    random = np.random.default_rng(0)
    confidence, correct = outcomes(random, samples, shape=shape)
    drawn = [ece(confidence, random.random(samples) < confidence, bins) for _ in range(3000)]
    assert estimate_ece(confidence, correct, bins).floor == pytest.approx(np.percentile(drawn, 95), rel=0.08)


@pytest.mark.parametrize(("samples", "copies"), [(200, 1), (10_000, 1), (200, 5)])
def test_a_calibrated_model_passes_its_floor_one_time_in_twenty(samples, copies):
    random, groups = np.random.default_rng(0), np.arange(samples).repeat(copies) if copies > 1 else None
    estimates = [estimate_ece(*np.repeat(outcomes(random, samples), copies, axis=1), groups=groups) for _ in range(300)]
    error, low, _, floor = np.transpose(estimates)
    assert 0.02 <= np.mean(error > floor) <= 0.085
    assert np.mean(low > 0) <= 0.05


def test_a_miscalibrated_model_is_found_and_its_interval_holds_the_truth():
    random = np.random.default_rng(0)
    error, low, high, floor = np.transpose([estimate_ece(*outcomes(random, 2000, power=1.5)) for _ in range(100)])
    population = random.beta(2, 2, 200_000)
    truth = (population - population**1.5).mean()
    assert (error > floor).all()
    assert np.mean((low <= truth) & (truth <= high)) >= 0.92
    assert 0.035 < np.mean(high - low) < 0.06
