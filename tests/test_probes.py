import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from layerlens.analysis import transforms
from layerlens.errors import LayerlensError
from layerlens.heads.features import examples_of
from layerlens.heads.laplace import fit_laplace
from layerlens.heads.modules import LinearHead, posterior_variance
from layerlens.heads.probes import PROBES
from layerlens.heads.targets import Targets


@pytest.fixture(scope="module")
def problem():
    """Correlated features on very different scales, one of them constant."""
    random = np.random.default_rng(0)
    labels = random.integers(4, size=1500)
    signal = random.normal(size=(4, 12))[labels] * 0.7 + random.normal(size=(1500, 12))
    features = signal @ (np.eye(12) + 2) * np.geomspace(1e-3, 1, 12) + 1
    return torch.tensor(np.column_stack([features, np.full(1500, 0.3)]), dtype=torch.float32), labels


@pytest.fixture
def fitted(problem):
    def fit(name):
        features, labels = problem
        examples = examples_of(
            lambda rows: features[rows],
            Targets(labels[:1000], 4),
            np.split(np.arange(1000), [850]),
            torch.device("cpu"),
        )
        return PROBES[name](*examples, 4, 0)

    return fit


def test_linear_solves_ridge_logistic_regression(problem, fitted, monkeypatch):
    features, labels = problem
    monkeypatch.setattr("layerlens.heads.linear_probe.PENALTIES", [1e-3])
    monkeypatch.setattr("layerlens.heads.linear_probe.FIRST_PENALTY", 0)
    head = fitted("linear")
    standardised = head.features(features).double().numpy()
    peer = LogisticRegression(C=1 / (1e-3 * 1000), tol=1e-10, max_iter=10_000).fit(standardised[:1000], labels[:1000])
    np.testing.assert_allclose(head(features).softmax(dim=1), peer.predict_proba(standardised), atol=0.01)


def test_linear_beats_the_papers_recipe_on_badly_scaled_features(problem, fitted):
    features, labels = problem
    accuracy = {
        name: (fitted(name)(features[1000:]).argmax(dim=1).numpy() == labels[1000:]).mean()
        for name in ("linear", "paper")
    }
    assert accuracy["linear"] > 0.8
    assert 0.25 < accuracy["paper"] < accuracy["linear"] - 0.1


def test_features_that_do_not_fit_in_memory_give_the_same_probe(fitted, monkeypatch):
    monkeypatch.setattr("layerlens.heads.features.BLOCK_BYTES", 10_000)
    resident = fitted("linear")
    monkeypatch.setattr("layerlens.devices.CPU_RESIDENT_BYTES", 15_000)
    torch.testing.assert_close(fitted("linear").state_dict(), resident.state_dict())


def test_the_laplace_predictive_agrees_with_sampling_the_weights():
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    head, train, test = LinearHead.of(torch.nn.Linear(4, 3)), torch.randn(30, 4), 3 * torch.randn(6, 4)
    head.weight *= 4
    phi, at = (np.column_stack([x, np.ones(len(x))]) for x in (train, test))
    weights = np.column_stack([head.weight, head.bias])
    p = softmax(phi @ weights.T, axis=1)
    v = np.linalg.inv(30**0.5 * np.mean([np.outer(row, row) for row in phi], axis=0) + np.eye(5) / 2**0.5)
    u = np.linalg.inv(30**0.5 * np.mean([np.diag(row) - np.outer(row, row) for row in p], axis=0) + np.eye(3) / 2**0.5)
    drawn = random.multivariate_normal(weights.ravel(), np.kron(u, v), 200_000).reshape(-1, 3, 5)
    sampled = softmax(drawn @ at.T, axis=1).mean(axis=0).T

    layer = fit_laplace(head, train.split(7))
    directions = random.standard_normal((40_000, 3)) @ layer.factor.numpy().T
    ours = np.exp(
        transforms.laplace(
            head(test).numpy()[None], posterior_variance(test, layer.whitener).numpy()[None], directions[None], 1
        )
    )
    np.testing.assert_allclose(ours[0], sampled, atol=0.006)
    assert np.abs(sampled - softmax(at @ weights.T, axis=1)).max() > 0.05


def test_a_diverged_network_gets_a_posterior_and_a_broken_one_is_refused():
    features = 1e22 * torch.rand(8, 40, generator=torch.Generator().manual_seed(0))
    layer = fit_laplace(LinearHead(40, 3), [features])
    assert (posterior_variance(features, layer.whitener) > 0).all()
    assert posterior_variance(features, layer.whitener).isfinite().all()
    with pytest.raises(LayerlensError, match="NaN"):
        fit_laplace(LinearHead(40, 3), [features * torch.nan])
