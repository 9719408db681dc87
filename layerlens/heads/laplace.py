"""The Kronecker-factored Laplace approximation of a last linear layer (Meronen et al., WACV 2024)."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from layerlens.heads.features import cholesky
from layerlens.heads.modules import Head, LinearHead
from layerlens.onednn import matmul

PRIOR_VARIANCE = 2.0
# The class factor is classes x classes for every exit.
MAX_CLASSES = 4096


@dataclass(frozen=True)
class LastLayer:
    """`whitener` R has R' R = V, the feature factor, and `factor` L has L L' = U, the class factor."""

    whitener: Tensor
    factor: Tensor


def fit_laplace(head: Head, training_blocks: Iterable[Tensor]) -> LastLayer:
    """A head that ends in no linear layer gets a posterior with no variance."""
    if not isinstance(head, LinearHead):
        classes = head(next(iter(training_blocks))).shape[1]
        return LastLayer(torch.zeros(1, 1), torch.zeros(classes, classes))
    classes, width = head.weight.shape
    # Totals are float64, on the CPU because MPS has none.
    of_features, of_classes = (torch.zeros(size, size, dtype=torch.float64) for size in (width + 1, classes))
    count = 0
    for pooled in training_blocks:
        features = head.features(pooled)
        phi, p = pad(features, (0, 1), value=1), linear(features, head.weight, head.bias).softmax(dim=1)
        products = matmul(phi.T, phi).cpu()
        # A network whose training diverged has features whose squares overflow float32.
        of_features += products if products.isfinite().all() else phi.cpu().double().T @ phi.cpu().double()
        of_classes += (p.sum(dim=0).diag() - matmul(p.T, p)).cpu()
        count += len(pooled)

    def precision_root(total: Tensor) -> Tensor:
        return cholesky(total / count**0.5 + torch.eye(len(total)) / PRIOR_VARIANCE**0.5, growth=1 + 1e-6)

    whitener = torch.linalg.solve_triangular(precision_root(of_features), torch.eye(width + 1).double(), upper=False)
    factor = torch.linalg.cholesky(torch.cholesky_inverse(precision_root(of_classes)))
    return LastLayer(whitener.float(), factor.float())
