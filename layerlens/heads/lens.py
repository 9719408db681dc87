"""A head for few samples and many classes: a ridge map from a layer into the model's own classifier."""

import torch
from torch import Tensor

from layerlens.heads.features import usable_scale
from layerlens.heads.modules import Head, LinearHead

# Times the mean square of the features' singular values.
PENALTIES = torch.logspace(-4, 2, 13, dtype=torch.float64)


def fit_lens(features: Tensor, final: Tensor, classifier: Head) -> LinearHead:
    """`final` holds what `classifier` reads, for the samples that have these `features`.

    Few samples span few directions. So a layer as wide as `final` first predicts each channel from its own, which
    carries over to classes that no sample showed, and the ridge map only corrects that.
    """
    logits = classifier(final).nan_to_num(neginf=-1e3).double()
    head = LinearHead(features.shape[1], logits.shape[1])
    head.mean.copy_(features.mean(dim=0))
    head.scale.copy_(usable_scale(features.std(dim=0), head.mean))
    inputs = head.features(features).double()
    weight = torch.zeros_like(head.weight, dtype=torch.float64)
    if isinstance(classifier, LinearHead) and features.shape == final.shape:
        slopes = (inputs * (final - final.mean(dim=0))).mean(dim=0)
        weight = classifier.weight * slopes
    rest = logits - logits.mean(dim=0) - inputs @ weight.T
    left, singular, right = torch.linalg.svd(inputs, full_matrices=False)
    projected = left.T @ rest

    def left_out_error(penalty: Tensor) -> float:
        """Of predicting each sample from the others."""
        kept = singular**2 / (singular**2 + penalty)
        leverage = left**2 @ kept + 1 / len(inputs)
        return float((((rest - left @ (kept[:, None] * projected)) / (1 - leverage[:, None])) ** 2).mean())

    penalty = min(PENALTIES * singular.square().mean().clamp(min=1e-12), key=left_out_error)
    weight += projected.T @ ((singular / (singular**2 + penalty))[:, None] * right)
    head.weight.copy_(weight)
    head.bias.copy_(logits.mean(dim=0))
    return head
