"""The default probe: ridge-penalised logistic regression on standardised features, solved to convergence."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layerlens.devices import matmul
from layerlens.heads.features import Examples, mean_loss, usable_scale
from layerlens.heads.modules import LinearHead
from layerlens.training.resuming import Snapshot

# From strong to weak, each solution starting the next. The search ends when the held-out loss stops falling.
PENALTIES = [10 ** (-step / 2) for step in range(-2, 17)]
FIRST_PENALTY = 5
WORTHWHILE_GAIN = 2e-4
# Convergence is the loss still to gain, as L-BFGS's own model of the curvature estimates it.
ROUGH, CONVERGED = 1e-4, 1e-6
MEMORY = 12
MAX_STEPS = 1000
# The intercept is all but free, yet stays finite for a class with no training sample.
INTERCEPT_PENALTY = 1e-6


def fit_linear(fit: Examples, select: Examples, classes: int, seed: int, snapshot: Snapshot) -> LinearHead:
    """The penalty is chosen on `select`, and the final probe is fitted on both."""
    head = LinearHead(fit.width, classes).to(fit.labels.device)
    _standardise(head, [fit, select])
    covariance = torch.zeros(fit.width, fit.width, device=head.mean.device)
    for features, _ in fit:
        covariance.add_(matmul(features.T, features), alpha=1 / len(fit))

    # A resumed fit retraces its search through the solutions that it has.
    solved = snapshot.state = tree_map_only(Tensor, lambda saved: saved.to(covariance.device), snapshot.state)

    def solve_at(index: int, start: Tensor) -> tuple[float, int, Tensor]:
        if (name := f"penalty {index}") not in solved:
            solved[name] = _solve([fit], covariance, PENALTIES[index], start, ROUGH, snapshot)
        weights = solved[name]
        return mean_loss(select, lambda features: _logits(weights, features).T), index, weights

    best = solve_at(FIRST_PENALTY, covariance.new_zeros(classes, fit.width + 1))
    for direction in (1, -1):
        while 0 <= best[1] + direction < len(PENALTIES):
            trial = solve_at(best[1] + direction, best[2])
            if not trial[0] < best[0] - WORTHWHILE_GAIN:
                break
            best = trial
        if best[1] != FIRST_PENALTY:
            break
    weights = _solve([fit, select], covariance, PENALTIES[best[1]], best[2], CONVERGED, snapshot)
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


def _solve(
    parts: Sequence[Examples], covariance: Tensor, penalty: float, start: Tensor, tolerance: float, snapshot: Snapshot
) -> Tensor:
    count, classes = sum(map(len, parts)), len(start)
    ridge = torch.full_like(start[0], penalty)
    ridge[-1] = INTERCEPT_PENALTY

    def objective(weights: Tensor) -> tuple[float, Tensor]:
        gradient = weights * ridge
        loss = (weights * gradient).sum() / 2
        for features, labels in (block for part in parts for block in part):
            errors = _logits(weights, features).log_softmax(dim=0)
            picked = (labels, torch.arange(len(labels), device=labels.device))
            loss -= errors[picked].sum() / count
            errors.exp_()[picked] -= 1
            gradient[:, :-1].add_(matmul(errors, features), alpha=1 / count)
            gradient[:, -1] += errors.sum(dim=1) / count
        return float(loss), gradient

    # Whitening, as a preconditioner: the Hessian is near the covariance times a typical p (1 - p).
    typical = 0.3 / classes
    hessian = torch.block_diag(covariance, covariance.new_ones(1, 1)) * typical
    hessian.diagonal().add_(ridge + 1e-5 * typical)
    while (result := torch.linalg.cholesky_ex(hessian)).info:
        hessian.diagonal().mul_(1.001)
    return _lbfgs(objective, lambda gradient: _whiten(result.L, gradient), start, tolerance, snapshot)


def _whiten(factor: Tensor, gradient: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, gradient.T, upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True).T


def _lbfgs(
    objective: Callable[[Tensor], tuple[float, Tensor]],
    precondition: Callable[[Tensor], Tensor],
    weights: Tensor,
    tolerance: float,
    snapshot: Snapshot,
) -> Tensor:
    """L-BFGS with a preconditioner, which torch's own lacks."""
    history: list[tuple[Tensor, Tensor, Tensor, float]]
    if "search" in snapshot.state:
        done, weights, loss, gradient, whitened, scale, history = snapshot.state.pop("search")
    else:
        loss, gradient = objective(weights)
        done, whitened, scale, history = 0, precondition(gradient), 1.0, []
    for step in range(done, MAX_STEPS):
        snapshot.keep(search=(step, weights, loss, gradient, whitened, scale, history))
        rest, direction, shares = gradient.clone(), whitened.clone(), []
        for moved, change, whitened_change, curvature in reversed(history):
            shares.append(_dot(moved, rest) / curvature)
            rest.sub_(change, alpha=shares[-1])
            direction.sub_(whitened_change, alpha=shares[-1])
        direction *= scale
        for (moved, change, _, curvature), share in zip(history, reversed(shares), strict=True):
            direction.add_(moved, alpha=share - _dot(change, direction) / curvature)
        if (promised := _dot(gradient, direction)) < 2 * tolerance:
            break
        for length in (0.3**attempt for attempt in range(12)):
            new_loss, new_gradient = objective(weights - length * direction)
            if new_loss <= loss - 1e-4 * length * promised:
                break
        else:
            break  # The loss is flat to float32 precision.
        moved, change, new_whitened = -length * direction, new_gradient - gradient, precondition(new_gradient)
        if (curvature := _dot(moved, change)) > 0:
            history = [*history[1 - MEMORY :], (moved, change, new_whitened - whitened, curvature)]
            scale = curvature / max(_dot(change, history[-1][2]), 1e-30)
        weights, loss, gradient, whitened = weights + moved, new_loss, new_gradient, new_whitened
    return weights


def _dot(left: Tensor, right: Tensor) -> float:
    return float(torch.dot(left.reshape(-1), right.reshape(-1)))
