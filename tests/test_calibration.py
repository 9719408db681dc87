import literal
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import synthetic_logits
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from layerlens import LayerlensError
from layerlens.analysis import ece, fit_temperature, reliability, top_label
from layerlens.analysis.softmax import read_softmax

seeds = st.integers(0, 2**16)


@pytest.mark.parametrize(
    ("confidence", "correct", "options", "expected"),
    [
        ([0.92, 1.0], [1, 0], {"bins": 10}, 0.46),
        ([0.5, 0.75], [1, 0], {"bins": 2}, 0.625),
        ([0.95] * 4, [1, 1, 0, 0], {}, 0.45),
        ([0.95] * 4, [1, 1, 0, 0], {"binning": "mass"}, 0.45),
        ([0.0, 0.05], [1, 0], {"bins": 10}, 0.475),
        (np.float32([0.6, 0.7]), [1, 0], {"bins": 5}, 0.55),
    ],
)
def test_ece_of_known_cases(confidence, correct, options, expected):
    assert ece(confidence, correct, **options) == pytest.approx(expected)


@given(seeds, st.integers(1, 50))
def test_ece_follows_its_equation(seed, bins):
    random = np.random.default_rng(seed)
    confidence, correct = random.random(80).round(2), random.random(80) < 0.6
    assert ece(confidence, correct, bins) == pytest.approx(literal.ece(confidence, correct, bins))


def test_empty_bins_stay_and_equal_mass_bins_are_equal():
    diagram = reliability([0.1, 0.9], [0, 1], bins=4)
    assert diagram.count.tolist() == [1, 0, 0, 1]
    assert np.isnan(diagram.accuracy[1:3]).all()
    assert reliability(np.linspace(0, 1, 60) ** 3, np.ones(60), 6, binning="mass").count.tolist() == [10] * 6


@pytest.mark.parametrize(
    ("confidence", "correct"), [([1.2], [1]), ([np.nan], [1]), ([0.5], [1, 0]), ([], []), ([0.5], [3])]
)
def test_ece_refuses_what_is_no_confidence(confidence, correct):
    with pytest.raises(LayerlensError, match="Expected"):
        ece(confidence, correct)


@given(seeds, st.sampled_from([2, 5, 40, 300]))
def test_readings_follow_their_equations_with_ties_and_masks(seed, classes):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, (12, classes)).round().astype(np.float32)
    logits[:, 1:][random.random((12, classes - 1)) < 0.2] = -np.inf
    labels = random.integers(classes, size=12)
    fast = read_softmax(logits, labels)._asdict()
    for row, label in enumerate(labels):
        assert {name: column[row] for name, column in fast.items()} == pytest.approx(
            literal.readings(logits[row], label), abs=2e-5
        )


def test_logits_are_never_taken_for_probabilities():
    assert top_label([[0.9, 0.1]])[1] == pytest.approx(0.68997, abs=1e-5)


@pytest.mark.parametrize("as_half", [np.float16, lambda rows: torch.tensor(rows, dtype=torch.bfloat16)])
def test_half_precision_does_not_saturate(as_half):
    assert top_label(as_half([[9, 0], [12, 0]]))[1] == pytest.approx([0.999877, 0.999994], abs=1e-6)


@pytest.mark.parametrize("row", [[np.nan, 0], [0, np.inf], [-np.inf, -np.inf]])
def test_broken_rows_are_named(row):
    with pytest.raises(LayerlensError, match="sample 1 "):
        top_label([[1, 0], row])
    with pytest.raises(LayerlensError, match="sample 1 "):
        fit_temperature([[1, 0], row], [0, 1])


@pytest.mark.parametrize(("gap", "expected"), [(10, 9.10239), (0.1, 0.091024)])
def test_known_temperatures(gap, expected):
    fit = fit_temperature([[gap, 0]] * 4, [0, 0, 0, 1])
    assert (fit.temperature, fit.at_bound) == (pytest.approx(expected, rel=1e-5), False)


@pytest.mark.parametrize("labels", [[1, 1, 1, 0], [0, 0, 0, 0]])
def test_a_fit_with_no_minimum_is_flagged(labels):
    fit = fit_temperature([[1, 0]] * 4, labels)
    assert fit.at_bound
    assert 0 < fit.temperature < np.inf


def least_nll(logits, labels):
    def nll(log_temperature):
        return -log_softmax(logits / np.exp(log_temperature), axis=1)[np.arange(len(labels)), labels].mean()

    return np.exp(minimize_scalar(nll, bounds=(-6, 6), options={"xatol": 1e-7}).x)


@given(seeds, st.sampled_from([0.02, 1, 60]))
def test_temperature_minimises_the_nll(seed, scale):
    logits, labels = synthetic_logits(layers=2, samples=200, seed=seed)
    assert fit_temperature(logits[1] * scale, labels).temperature == pytest.approx(
        least_nll(logits[1] * float(scale), labels), rel=1e-3
    )


def test_a_subsample_of_sorted_classes_only_starts_the_search():
    logits, labels = synthetic_logits(layers=2, samples=4000)
    order = np.argsort(labels)
    assert fit_temperature(logits[1, order], labels[order]).temperature == pytest.approx(
        least_nll(logits[1], labels), rel=1e-4
    )


def test_unlabelled_samples_do_not_inform_the_temperature():
    rows, labels = [[10, 0]] * 6, np.array([[0.0], [0], [0], [1], [-100], [-1]])
    assert fit_temperature(rows, labels).temperature == pytest.approx(9.10239, rel=1e-5)
