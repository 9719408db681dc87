"""Rewrites a traced model for inference. A tap is a user of its node, so nothing is merged across one."""

import operator
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from layerlens.models.graph import called


def optimise(module: fx.GraphModule, device: torch.device) -> None:
    _fold_batch_norms(module)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        _use_onednn(module)
    module.recompile()


def optimised(layers: nn.Module) -> nn.Module:
    """For plain layers in eval mode, with no taps among them."""
    module = fx.symbolic_trace(layers)
    optimise(module, next(layers.parameters()).device)
    return module


def _fold_batch_norms(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        norm: Any = called(node, module)
        if type(norm) not in (nn.BatchNorm2d, BatchNormAct2d) or norm.running_mean is None:
            continue
        before = node.all_input_nodes[0]
        convolution: Any = called(before, module)
        if type(convolution) in (nn.Conv2d, Conv2dSame) and len(before.users) == 1:
            _point_at(before, fuse_conv_bn_eval(convolution, norm), module)
            if isinstance(activation := getattr(norm, "act", None), nn.Identity | None):
                _absorb(before, node)
            else:
                _point_at(node, activation, module)


def _use_onednn(module: fx.GraphModule) -> None:
    """On a CPU: weights packed once instead of at every call, and additions and ReLUs done while in cache."""
    for node in list(module.graph.nodes):
        layer: Any = called(node, module)
        if type(layer) is nn.Linear:
            _point_at(node, PackedLinear(layer), module)
        elif type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            packed = PackedConvolution(layer)
            _point_at(node, packed, module)
            if _is_residual_sum(user := _only_user(node)) and _is_relu(_only_user(user), module):
                user.prepend(node)
                node.args = (*node.args, next(term for term in user.args if term is not node))
                _absorb(node, user)
            if _is_relu(user := _only_user(node), module):
                packed.relu = True
                _absorb(node, user)


def _point_at(node: fx.Node, replacement: nn.Module, root: fx.GraphModule) -> None:
    """Under a new name, since other nodes may share the old module."""
    node.target = f"rewritten_{node.name}"
    root.add_module(node.target, replacement)


def _absorb(node: fx.Node, user: fx.Node) -> None:
    user.replace_all_uses_with(node)
    node.graph.erase_node(user)


def _only_user(node: Any) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_residual_sum(node: fx.Node | None) -> bool:
    is_sum = node is not None and node.target in (operator.add, operator.iadd, torch.add) and not node.kwargs
    return bool(is_sum and node and len(node.all_input_nodes) == 2)


def _is_relu(node: fx.Node | None, root: nn.Module) -> bool:
    return node is not None and (type(called(node, root)) is nn.ReLU or node.target in (torch.relu, nn.functional.relu))


class _Packed(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self._packed: dict[Any, Tensor] = {}


class PackedLinear(_Packed):
    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.layer.weight
        if weight.dtype not in self._packed:
            self._packed = {weight.dtype: torch.ops.mkldnn._reorder_linear_weight(weight, 1024)}
        packed = self._packed[weight.dtype]
        return torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), packed, self.layer.bias, "none", [], "")


class PackedConvolution(_Packed):
    relu = False

    def forward(self, maps: Tensor, residual: Tensor | None = None) -> Tensor:
        layer, kernels = self.layer, torch.ops.mkldnn
        maps = maps.to(layer.weight.dtype).contiguous(memory_format=torch.channels_last)
        geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        # The best packing depends on the input's shape, and the wrong one is converted slowly at each call.
        if (key := (maps.dtype, maps.shape)) not in self._packed:
            packed = kernels._reorder_convolution_weight(layer.weight, *geometry, list(maps.shape))
            # Most shapes want the same packing, and share one copy of it.
            self._packed[key] = self._packed.setdefault(
                kernels._get_mkldnn_serialized_md(packed).numpy().tobytes(), packed
            )
        weights = (self._packed[key], layer.bias, *geometry)
        if residual is None:
            return kernels._convolution_pointwise(maps, *weights, "relu" if self.relu else "none", [], "")
        return kernels._convolution_pointwise.binary(
            maps, residual.to(maps.dtype), *weights, "add", 1.0, "relu", [], ""
        )
