"""Traces a model into a graph whose outputs are its taps, and cuts that graph between them."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from timm.layers import get_notrace_functions
from torch import fx, nn

from layerlens.models.dataflow import assign_stages
from layerlens.models.entry import Entry, Tap

# Kept whole, so that batch norm can be folded into the convolution before it.
LAYERS = (nn.Conv2d, nn.BatchNorm2d, nn.LayerNorm)


class _Tracer(fx.Tracer):
    def __init__(self, taps: Sequence[Tap], opaque: set[type]) -> None:
        super().__init__(autowrap_functions=tuple(get_notrace_functions()))
        self.taps, self.opaque = taps, opaque
        self.tapped: dict[int, fx.Node] = {}
        self.inside: list[nn.Module] = []

    def holds_tap(self, module: nn.Module) -> bool:
        return any(tap.module.startswith(f"{self.path_of_module(module)}.") for tap in self.taps)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        whole = type(module) in self.opaque or isinstance(module, LAYERS) or super().is_leaf_module(module, name)
        return whole and not self.holds_tap(module)

    def call_module(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.inside.append(module)
        output = super().call_module(module, forward, args, kwargs)
        self.inside.pop()
        for index, tap in enumerate(self.taps):
            if tap.module == self.path_of_module(module):
                self.tapped[index] = tap.pick(args, output).node
        return output


def trace_taps(entry: Entry, taps: Sequence[Tap]) -> fx.GraphModule:
    """A module that cannot be traced, and holds no tap, stays whole. Any other failure is raised."""
    opaque: set[type] = set()
    while True:
        tracer = _Tracer(taps, opaque)
        try:
            graph = tracer.trace(entry)
            break
        except Exception:
            suspects = [m for m in tracer.inside if type(m) not in opaque and not tracer.holds_tap(m)]
            if not suspects:
                raise
            opaque.add(type(suspects[-1]))
    module = fx.GraphModule(entry, graph)
    for node in list(graph.nodes):
        _make_explicit(node, module)
    # Set last, so that a tap keeps the node from before any in-place change.
    graph.output_node().args = (tuple(tracer.tapped[index] for index in range(len(taps))),)
    for node in list(graph.nodes):
        if isinstance(called(node, module), nn.Identity | nn.Dropout) and node.args:
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return module


def called(node: Any, root: nn.Module) -> nn.Module | None:
    is_call = isinstance(node, fx.Node) and node.op == "call_module"
    return root.get_submodule(node.target) if is_call else None


def _make_explicit(node: fx.Node, root: nn.Module) -> None:
    """Readers of a tensor that was changed in place must depend on that change."""
    name = str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")
    in_place = getattr(called(node, root), "inplace", False) or node.kwargs.get("inplace")
    if (in_place or (name.endswith("_") and name not in ("and_", "or_", "not_"))) and node.all_input_nodes:
        node.all_input_nodes[0].replace_all_uses_with(node, lambda user: user > node)
    if node.op == "call_method" and name == "view" and not isinstance(node.args[-1], torch.dtype):
        # A view that suits contiguous tensors can fail on channels-last ones.
        node.target = "reshape"


class Stage(nn.Module):
    """`body` takes the live tensors from one tap to the next. `branch` gives the tapped tensor from them."""

    def __init__(self, body: nn.Module, branch: nn.Module) -> None:
        super().__init__()
        self.body, self.branch = body, branch


def cut(module: fx.GraphModule, arity: int) -> list[Stage]:
    """One stage per output. A node that only one tap needs, like an exit's own convolution, is in its branch."""
    inputs, *nodes, output = module.graph.nodes
    taps, given = output.args[0], {user.args[1]: user for user in inputs.users}
    work = [node for node in nodes if node.op != "get_attr" and node not in given.values()]
    needed = {output: np.zeros(len(taps), bool)}
    for node in reversed(work):
        needed[node] = np.any([np.array([tap is node for tap in taps]), *(needed[user] for user in node.users)], axis=0)
    stage_of, private = assign_stages(np.array([needed[node] for node in work]).reshape(-1, len(taps)))
    live: list[Any] = [given.get(position) for position in range(arity)]
    stages, done = [], {output}
    for index, tap in enumerate(taps):
        body, branch = ([*compress(work, (stage_of == index) & mask)] for mask in (~private, private))
        done.update(body)
        after = [node for node in (*live, *body) if node and (node in taps[index:] or node.users.keys() - done)]
        stages.append(Stage(_extract(module, live, body, tuple(after)), _extract(module, after, branch, tap)))
        done.update(branch)
        live = after
    return stages


def _extract(root: fx.GraphModule, inputs: Sequence[Any], work: Sequence[fx.Node], result: Any) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"live_{position}") for position, node in enumerate(inputs)}

    def copy_of(node: fx.Node) -> fx.Node:
        return graph.node_copy(node) if node.op == "get_attr" else copies[node]

    for node in work:
        copies[node] = graph.node_copy(node, copy_of)
    graph.output(fx.map_arg(result, copy_of))
    return fx.GraphModule(root, graph)
