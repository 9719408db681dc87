"""Replacements for two kernels that dominate a CPU training step. The weights and their names stay the same."""

from typing import Any

import torch
from timm.layers import Attention
from torch import Tensor, nn

NARROW = 64


def use_fast_kernels(network: nn.Module) -> None:
    for module in list(network.modules()):
        if isinstance(module, Attention):
            # The fused backward pass is several times slower than two matrix products in bfloat16.
            module.fused_attn = False  # type: ignore[misc]
        if isinstance(module, nn.Sequential) and [type(step) for step in module[1:]] == [nn.BatchNorm2d, nn.ReLU]:
            norm: Any = module[1]
            if norm.num_features < NARROW:
                module[1], module[2] = NarrowNormReLU(norm.num_features), nn.Identity()
                module[1].load_state_dict(norm.state_dict())


class NarrowNormReLU(nn.BatchNorm2d):
    """Batch norm and ReLU for channels-last maps with few channels.

    torch vectorises along the channels, so MSDNet's maps of 3 to 24 channels spend half of a step in
    batch norm. Viewing each image row as one long vector gives the same numbers several times faster.
    """

    def forward(self, maps: Tensor) -> Tensor:
        return _ByRows.apply(maps, self.weight, self.bias, self) if self.training else super().forward(maps).relu_()


def _rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[3] * maps.shape[1])


def _maps(rows: Tensor, like: Tensor) -> Tensor:
    count, channels, height, width = like.shape
    return rows.view(count, height, width, channels).permute(0, 3, 1, 2)


class _ByRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        rows, width = _rows(maps), maps.shape[3]
        columns = torch.zeros(2, rows.shape[1], dtype=weight.dtype)
        means, variances = (s.view(width, -1) for s in torch.ops.aten.batch_norm_update_stats(rows, *columns, 0.0))
        mean = means.mean(dim=0)
        variance = (variances + (means - mean).square()).mean(dim=0)
        count = len(rows) * width
        norm.num_batches_tracked += 1
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        wide = torch.stack([weight, bias, mean, variance]).repeat(1, width)
        result = torch.ops.aten.native_batch_norm(rows, *wide, False, 0.0, norm.eps)[0].relu_()
        context.save_for_backward(maps, result, wide)
        context.eps = norm.eps
        return _maps(result, maps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        maps, result, (weight, _, mean, variance) = context.saved_tensors
        rows, width = _rows(maps), maps.shape[3]
        gated = torch.ops.aten.threshold_backward(_rows(gradient), result, 0)
        # The gradient as if mean and variance were constants; `through_statistics` takes off their share.
        direct, *sums = torch.ops.aten.native_batch_norm_backward(
            gated, rows, weight, mean, variance, None, None, False, context.eps, [True] * 3
        )
        of_weight, of_bias = totals = torch.stack(sums).view(2, width, -1).sum(dim=1)
        slope, offset = totals.repeat(1, width) * (weight * (variance + context.eps).rsqrt() / (len(rows) * width))
        through_statistics = torch.ops.aten.native_batch_norm(
            rows, slope, offset, mean, variance, False, 0.0, context.eps
        )
        return _maps(direct.sub_(through_statistics[0]), maps), of_weight, of_bias, None
