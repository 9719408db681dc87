import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.linear_model import BayesianRidge
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerlens as ll
from layerlens.analysis.intervals import Intervals, likelihood_ratio_set
from layerlens.extract import extract
from layerlens.heads.bayesian import fit_bayesian


@given(st.integers(0, 2**16), st.sampled_from([0, 1e6]))
def test_intervals_agree_with_a_grid_over_y(seed, offset):
    random = np.random.default_rng(seed)
    mean, variance, noise = (
        random.normal(offset, 1.5, (4, 1)),
        random.uniform(0.05, 3, (4, 1)),
        random.uniform(0.1, 1, 4),
    )
    drawn, grid = random.normal(mean, np.sqrt(variance)), offset + np.linspace(-40, 40, 16_001)
    s2 = noise[:, None]
    log_ratio = np.cumsum(
        norm.logpdf(grid, mean, np.sqrt(s2 + variance)) - norm.logpdf(grid, drawn, np.sqrt(s2)), axis=0
    )
    found = likelihood_ratio_set(mean, variance, noise, drawn, 0.05)
    np.testing.assert_array_equal(found.contains(grid), log_ratio <= np.log(20))


def test_no_root_is_empty_and_no_variance_is_the_whole_line():
    mean = np.array([[0.0], [30.0]])
    apart = likelihood_ratio_set(mean, np.ones((2, 1)), np.ones(2), mean, 0.05)
    assert (apart.empty[:, 0].tolist(), apart.width[1, 0], apart.contains(np.zeros(1))[1, 0]) == (
        [False, True],
        0,
        False,
    )
    certain = likelihood_ratio_set(mean, np.zeros((2, 1)), np.ones(2), mean, 0.05)
    assert (certain.lower[1, 0], certain.upper[1, 0]) == (-np.inf, np.inf)
    assert Intervals(np.array([[0.0], [2], [0]]), np.array([[1.0], [3], [3]])).intersected().empty[:, 0].tolist() == [
        False,
        True,
        True,
    ]


def test_the_head_is_bayesian_ridge_in_the_targets_own_units():
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 3))
    x, y = (x - x.mean(0)) / x.std(0), x @ [1, -2, 0] + random.normal(size=60)
    y = (y - y.mean()) / y.std()
    head = fit_bayesian(5 * x + 1, 1000 * y + 7)
    mean, variance = head(torch.from_numpy(5 * x + 1)).numpy().T
    design = np.column_stack([x, np.ones(60)])
    model = BayesianRidge(fit_intercept=False).fit(design, y)
    np.testing.assert_allclose(mean, 1000 * model.predict(design) + 7, rtol=1e-6)
    np.testing.assert_allclose(variance, 1e6 * (design @ model.sigma_ * design).sum(axis=1), rtol=1e-6)
    assert head.noise.item() == pytest.approx(1e6 / model.alpha_)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, 12), nn.Softplus()) for width in (1, 12, 12))
        self.heads = nn.ModuleList(nn.Linear(12, 1) for _ in range(3))

    def forward(self, x):
        return [head(x := block(x)).squeeze(1) for block, head in zip(self.blocks, self.heads, strict=True)]


@pytest.mark.parametrize("from_files", [True, False])
def test_from_a_model_with_numeric_targets_to_intervals(tmp_path, from_files):
    torch.manual_seed(0)
    x = 2 * torch.randn(4000, 1)
    y = 50 + x[:, 0] + 0.3 * torch.randn(4000)
    pd.DataFrame({"id": range(4000), "x": x[:, 0], "price": y}).to_parquet(tmp_path / "data.parquet")
    data = (
        (tmp_path / "data.parquet", {"target": "price"})
        if from_files
        else (DataLoader(TensorDataset(x, y), 256), {"regression": True})
    )
    extract(Regressor(), data[0], tmp_path / "run", **data[1])
    analysis = ll.tables.analyze(tmp_path / "run")
    assert analysis.tables["layers"]["rmse"].to_numpy() == pytest.approx(0.3, abs=0.04)
    coverage = analysis.tables["sets"].groupby("method")["coverage"].last()
    assert coverage[["nested", "bayes"]].to_numpy() == pytest.approx(0.95, abs=0.04)
    assert coverage["avcs"] > 0.92
    assert "policies" in analysis.left_out
    assert {"target", "mean", "variance"} < set(pd.read_parquet(tmp_path / "run" / "predictions"))
    assert set(ll.figures.regenerate(tmp_path / "run")[0].figures) == {"sets", "regression_bands"}
    with pytest.raises(ll.NotApplicable, match="for classifiers"):
        ll.tables.policies(ll.load(tmp_path / "run"))
