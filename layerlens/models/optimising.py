"""Rewrites one stage's graph for speed, and moves it to its device. A stage ends at its tap, so nothing crosses one."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.utils import fuse_conv_bn_weights

from layerlens import onednn

aten = torch.ops.aten
RELUS, SUMS = (aten.relu.default, aten.relu_.default), (aten.add.Tensor, aten.add_.Tensor)


def optimise(module: fx.GraphModule, dtype: torch.dtype, use_onednn: bool) -> None:
    """Fold batch norms into convolutions, and store the weights in `dtype`, channels last."""
    for node in list(module.graph.nodes):
        if node.target not in (aten.conv2d.default, aten.linear.default) or not _has_constant(node, "weight", "bias"):
            continue
        weight, bias = _constants(node, "weight", "bias")
        if node.target is aten.conv2d.default:
            weight, bias = _with_batch_norm(node, weight, bias)
            weight = weight.contiguous(memory_format=torch.channels_last)
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        if not use_onednn:
            node.args = (node.args[0], _stored(node, "weight", weight), _stored(node, "bias", bias), *node.args[3:])
        elif node.target is aten.conv2d.default:
            _pack_convolution(node, weight, bias)
        else:
            _pack_linear(node, weight, bias)
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            module.graph.erase_node(node)
    for name in module._buffers.keys() - {node.target for node in module.graph.find_nodes(op="get_attr")}:
        delattr(module, name)
    module.recompile()


def move(module: fx.GraphModule, device: torch.device) -> None:
    """The graph was traced on the CPU, and names it wherever it makes a tensor."""

    def moved(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    for part in module.to(device).modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
            part.recompile()


def _arguments(node: Any) -> dict[str, Any]:
    """By name, with their defaults."""
    declared = node.target._schema.arguments
    given = {each.name: value for each, value in zip(declared, node.args, strict=False)}
    return {each.name: each.default_value for each in declared} | given | node.kwargs


def _has_constant(node: fx.Node, *names: str) -> bool:
    return all(_arguments(node)[name] is None or _arguments(node)[name].op == "get_attr" for name in names)


def _constants(node: fx.Node, *names: str) -> list[Any]:
    given = [_arguments(node)[name] for name in names]
    return [each and getattr(node.graph.owning_module, each.target) for each in given]


def _stored(node: Any, name: str, tensor: Tensor | None) -> fx.Node | None:
    if tensor is None:
        return None
    node.graph.owning_module.register_buffer(f"{node.name}_{name}", tensor)
    with node.graph.inserting_before(node):
        return node.graph.get_attr(f"{node.name}_{name}")


def _only_user(node: fx.Node | None, *targets: Any) -> Any:
    """The one node that reads `node`, if it is one of these operators."""
    users = list(node.users) if node else []
    return users[0] if len(users) == 1 and users[0].target in targets else None


def _absorb(node: fx.Node, user: fx.Node) -> None:
    user.replace_all_uses_with(node)
    node.graph.erase_node(user)


def _with_batch_norm(node: fx.Node, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    norm, names = _only_user(node, aten.batch_norm.default), ("running_mean", "running_var", "weight", "bias")
    if not norm or _arguments(norm)["training"] or not _has_constant(norm, *names):
        return weight, bias
    mean, variance, scale, shift = _constants(norm, *names)
    weight, bias = fuse_conv_bn_weights(weight, bias, mean, variance, _arguments(norm)["eps"], scale, shift)
    _absorb(node, norm)
    return weight.detach(), bias.detach()


def _pack_linear(node: fx.Node, weight: Tensor, bias: Tensor | None) -> None:
    approximation = None
    if gelu := _only_user(node, aten.gelu.default):
        approximation = _arguments(gelu)["approximate"]
        _absorb(node, gelu)
    _replace_by(node, onednn.Linear(weight, bias, approximation), node.args[0])


def _pack_convolution(node: fx.Node, weight: Tensor, bias: Tensor | None) -> None:
    geometry = tuple(_arguments(node)[name] for name in ("padding", "stride", "dilation", "groups"))
    inputs, total = [node.args[0]], _only_user(node, *SUMS)
    if _only_user(total, *RELUS) and _adds_equal_shapes(total):
        inputs += [term for term in total.args if term is not node]
        total.prepend(node)
        _absorb(node, total)
    if relu := _only_user(node, *RELUS):
        _absorb(node, relu)
    _replace_by(node, onednn.Convolution(weight, bias, geometry, relu=bool(relu)), *inputs)


def _adds_equal_shapes(total: fx.Node) -> bool:
    shapes = [str(getattr(term.meta.get("val"), "shape", "")) for term in total.all_input_nodes]
    return len(shapes) == 2 and shapes[0] == shapes[1] and not total.kwargs


def _replace_by(node: Any, module: torch.nn.Module, *inputs: Any) -> None:
    node.graph.owning_module.add_module(f"{node.name}_packed", module)
    with node.graph.inserting_before(node):
        call = node.graph.call_module(f"{node.name}_packed", inputs)
    call.meta = node.meta
    _absorb(call, node)
