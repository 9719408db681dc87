"""Bayesian linear regression heads, with prior and noise chosen by maximising the evidence."""

import numpy as np
import torch
from sklearn.linear_model import BayesianRidge

from layerlens.heads.features import usable_scale
from layerlens.heads.modules import BayesianHead


def fit_bayesian(features: np.ndarray, targets: np.ndarray) -> BayesianHead:
    """On h = (standardised features, 1), for standardised targets, so that no unit of measure matters."""
    features = features.astype(np.float64)
    mean, scale = features.mean(axis=0), features.std(axis=0)
    scale = usable_scale(torch.from_numpy(scale), torch.from_numpy(mean)).numpy()
    centre, unit = targets.mean(), targets.std() or 1.0
    design = np.column_stack([(features - mean) / scale, np.ones(len(features))])
    fitted = BayesianRidge(fit_intercept=False).fit(design, (targets - centre) / unit)
    precision = fitted.lambda_ * np.eye(design.shape[1]) + fitted.alpha_ * design.T @ design
    state = {
        "mean": mean,
        "scale": scale,
        "weight": unit * fitted.coef_[None, :-1],
        "bias": unit * fitted.coef_[-1:] + centre,
        "whitener": unit * np.linalg.inv(np.linalg.cholesky(precision)),
        "noise": unit**2 / fitted.alpha_,
    }
    head = BayesianHead(features.shape[1])
    head.load_state_dict({name: torch.as_tensor(values) for name, values in state.items()})
    return head
