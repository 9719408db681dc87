"""The default probe: ridge-penalised logistic regression on standardised features, solved to convergence."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layerlens.heads.features import Examples, cholesky, mean_loss, usable_scale
from layerlens.heads.modules import LinearHead
from layerlens.onednn import matmul

# From strong to weak, each solution starting the next. The search ends when the held-out loss stops falling.
PENALTIES = [10 ** (-step / 2) for step in range(-2, 17)]
FIRST_PENALTY = 5
WORTHWHILE_GAIN = 2e-4
# A search ends when a step gains less than this in loss.
ROUGH, CONVERGED = 1e-4, 1e-6
MEMORY = 12
MAX_STEPS = 1000
# The intercept is all but free, yet stays finite for a class with no training sample.
INTERCEPT_PENALTY = 1e-6


class Trial(NamedTuple):
    """The held-out loss of the weights that were fitted with PENALTIES[penalty]."""

    loss: float
    penalty: int
    weights: Tensor


def fit_linear(fit: Examples, select: Examples, classes: int, seed: int) -> LinearHead:
    """The penalty is chosen on `select`, and the final probe is fitted on both."""
    head = LinearHead(fit.width, classes).to(fit.device)
    _standardise(head, [fit, select])
    covariance = torch.zeros(fit.width, fit.width, device=head.mean.device)
    for features, _ in fit:
        covariance.add_(matmul(features.T, features), alpha=1 / len(fit))

    def solve_at(index: int, start: Tensor) -> Trial:
        weights = _solve([fit], covariance, PENALTIES[index], start, ROUGH)
        return Trial(mean_loss(select, lambda features: _logits(weights, features).T), index, weights)

    best = solve_at(FIRST_PENALTY, covariance.new_zeros(classes, fit.width + 1))
    for direction in (1, -1):
        while 0 <= best.penalty + direction < len(PENALTIES):
            trial = solve_at(best.penalty + direction, best.weights)
            if not trial.loss < best.loss - WORTHWHILE_GAIN:
                break
            best = trial
        if best.penalty != FIRST_PENALTY:
            break
    weights = _solve([fit, select], covariance, PENALTIES[best.penalty], best.weights, CONVERGED)
    head.weight.copy_(weights[:, :-1])
    head.bias.copy_(weights[:, -1])
    return head


def _standardise(head: LinearHead, parts: Sequence[Examples]) -> None:
    count = sum(map(len, parts))
    head.mean += sum(x.sum(dim=0) for part in parts for x, _ in part) / count
    spread = (sum((x - head.mean).square_().sum(dim=0) for part in parts for x, _ in part) / count) ** 0.5
    head.scale.copy_(usable_scale(spread, head.mean))
    for part in parts:
        part.transform(head.features)


def _logits(weights: Tensor, features: Tensor) -> Tensor:
    """Of shape (classes, samples), which keeps the softmax vectorised when there are few classes."""
    return matmul(weights[:, :-1], features.T).add_(weights[:, -1:])


def _solve(parts: Sequence[Examples], covariance: Tensor, penalty: float, start: Tensor, tolerance: float) -> Tensor:
    count, classes = sum(map(len, parts)), len(start)
    ridge = torch.full_like(start[0], penalty)
    ridge[-1] = INTERCEPT_PENALTY

    # The search is in whitened coordinates: the Hessian is near the covariance times a typical p (1 - p).
    typical = 0.3 / classes
    hessian = torch.block_diag(covariance, covariance.new_ones(1, 1)) * typical
    hessian.diagonal().add_(ridge + 1e-5 * typical)
    root = cholesky(hessian, growth=1.001)
    moved = torch.zeros_like(start)

    def current_weights() -> Tensor:
        return start + torch.linalg.solve_triangular(root.T, moved.T, upper=True).T

    @torch.no_grad()
    def objective() -> Tensor:
        weights = current_weights()
        gradient = weights * ridge
        loss = (weights * gradient).sum() / 2
        for features, targets in (block for part in parts for block in part):
            errors = _logits(weights, features).log_softmax(dim=0)
            if targets.ndim == 1:
                picked = (targets, torch.arange(len(targets), device=targets.device))
                loss -= errors[picked].sum() / count
                errors.exp_()[picked] -= 1
            else:
                loss -= (errors * targets.T).sum() / count
                errors.exp_().sub_(targets.T)
            gradient[:, :-1].add_(matmul(errors, features), alpha=1 / count)
            gradient[:, -1] += errors.sum(dim=1) / count
        moved.grad = torch.linalg.solve_triangular(root, gradient.T, upper=False).T.contiguous()
        return loss

    torch.optim.LBFGS(
        [moved], max_iter=MAX_STEPS, tolerance_change=tolerance, history_size=MEMORY, line_search_fn="strong_wolfe"
    ).step(objective)
    return current_weights()
