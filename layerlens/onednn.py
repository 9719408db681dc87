"""torch's private oneDNN operators, which no other module names. Where `supports` says no, public torch is used.

benchmarks/extraction.py measures what they are worth.
"""

from typing import Any

import torch
from torch import Tensor, nn

_OPERATORS = (
    "_linear_pointwise",
    "_convolution_pointwise",
    "_reorder_convolution_weight",
    "_reorder_linear_weight",
    "_get_mkldnn_serialized_md",
    "_is_mkldnn_bf16_supported",
)
_kernels: Any = torch.ops.mkldnn


def supports(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    if device.type != "cpu" or not all(hasattr(_kernels, name) for name in _OPERATORS):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _kernels._is_mkldnn_bf16_supported())


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for large float32 matrices, without gradients. On AMD's CPUs, oneDNN is twice as fast as MKL."""
    if supports(left.device):
        return _kernels._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


class Linear(nn.Module):
    """Packs its weights once, instead of at every call. A `gelu`, "none" or "tanh", is applied while in cache."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gelu: str | None = None) -> None:
        super().__init__()
        self.packed, self.bias = _kernels._reorder_linear_weight(weight, 1024), bias
        self.activation: tuple[Any, ...] = ("gelu", [], gelu) if gelu else ("none", [], "")

    def forward(self, inputs: Tensor) -> Tensor:
        return _kernels._linear_pointwise(inputs.to(self.packed.dtype), self.packed, self.bias, *self.activation)


class Convolution(nn.Module):
    """Packs its weights once, and adds a residual and applies a ReLU while the result is in cache.

    `geometry` is the padding, stride, dilation and groups.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...], relu: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.geometry, self.relu = weight, bias, geometry, relu
        self._by_shape: dict[torch.Size, Tensor] = {}
        self._by_packing: dict[bytes, Tensor] = {}

    def forward(self, maps: Tensor, residual: Tensor | None = None) -> Tensor:
        maps = maps.to(self.weight.dtype).contiguous(memory_format=torch.channels_last)
        weights = (self._packed_for(maps.shape), self.bias, *self.geometry)
        if residual is None:
            return _kernels._convolution_pointwise(maps, *weights, "relu" if self.relu else "none", [], "")
        return _kernels._convolution_pointwise.binary(
            maps, residual.to(maps.dtype), *weights, "add", 1.0, "relu", [], ""
        )

    def _packed_for(self, shape: torch.Size) -> Tensor:
        """The best packing depends on the input's shape. Most shapes want the same, and share one copy of it."""
        if shape not in self._by_shape:
            packed = _kernels._reorder_convolution_weight(self.weight, *self.geometry, list(shape))
            packing = _kernels._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._by_shape[shape] = self._by_packing.setdefault(packing, packed)
        return self._by_shape[shape]
