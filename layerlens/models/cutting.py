"""Cuts a model's graph between its taps."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import free_symbols, is_concrete_int

from layerlens.models.dataflow import assign_stages
from layerlens.models.entry import Tap
from layerlens.models.tracing import Graph

# How a value that later stages need depends on the batch. A tensor with a row per sample has that axis as its role.
SHARED, PER_SAMPLE = "the same for all samples", "a number that grows with their count"
Role = int | str | None


@dataclass(frozen=True)
class Stage:
    """`body` takes the live values from one tap to the next. `branch` gives the tapped tensor from them.

    `roles` are those of the values that `body` returns. With a None among them, the batch cannot be divided there.
    `pads` has what each is padded with, if they are all sequences that can be given another length.
    """

    body: fx.GraphModule
    branch: fx.GraphModule
    roles: list[Role]
    pads: list[int] | None


def cut(graph: Graph, taps: Sequence[Tap]) -> list[Stage]:
    """One stage per tap. A node that only one tap needs, like an exit's own convolution, is in its branch."""
    tapped = [graph.nodes[tap] for tap in taps]
    needed_by = _needed_by(graph, tapped)
    from_data = _computed_from(graph, graph.inputs)
    # So that sequences can change their length between stages, each stage makes its own masks from the inputs.
    remade = _masks_and_sizes(graph) if graph.signature.pads else set()
    work = [node for node, mask in needed_by.items() if mask.any() and node not in remade]
    stage_of, private = assign_stages(np.array([needed_by[node] for node in work]).reshape(-1, len(taps)))
    stages, live, waiting = [], list(graph.inputs), set(work)
    for position, tap in enumerate(tapped):
        body = [work[at] for at in np.flatnonzero((stage_of == position) & ~private)]
        branch = [work[at] for at in np.flatnonzero((stage_of == position) & private)]
        waiting -= set(body)
        kept = {*tapped[position:], *(graph.inputs if remade else ())}
        after = [node for node in (*live, *body) if node in kept or waiting & node.users.keys()]
        roles = [_role(node, graph, node in from_data) for node in after]
        modules = _module(graph, live, body, tuple(after)), _module(graph, after, branch, tap)
        stages.append(Stage(*modules, roles, _pads(after, graph)))
        waiting -= set(branch)
        live = after
    return stages


def _needed_by(graph: Graph, tapped: list[fx.Node]) -> dict[fx.Node, np.ndarray]:
    """For each operation, in running order, a mask over the taps."""
    operations = [node for node in graph.graph.nodes if node.op.startswith("call")]
    needed = {node: np.array([tap is node for tap in tapped]) for node in operations}
    for node in reversed(operations):
        for user in node.users.keys() & needed.keys():
            needed[node] |= needed[user]
    for node in operations:
        # The results of one operation are unpacked together, so that no tuple passes from stage to stage.
        if node.target is getitem and needed[node].any():
            needed[node] = needed[node.args[0]]
    return needed


def _masks_and_sizes(graph: Graph) -> set[fx.Node]:
    """The operations that need no more than the inputs' sizes and the inputs other than the tokens."""
    tokens = graph.inputs[graph.signature.main]
    from_tokens, found = _computed_from(graph, [tokens]), set[fx.Node]()
    for node in graph.graph.nodes:
        sources = [each for each in node.all_input_nodes if each.op.startswith("call")]
        if node.op == "call_function" and node not in from_tokens and found.issuperset(sources):
            found.add(node)
    return found


def _pads(live: Sequence[fx.Node], graph: Graph) -> list[int] | None:
    if graph.signature.pads is None:
        return None
    pad_of = dict(zip(graph.inputs, graph.signature.pads, strict=True))
    sizes = {str(node.meta["val"].shape[:2]) for node in graph.inputs}

    def holds_tokens(value: Any) -> bool:
        shape = value.shape if isinstance(value, Tensor) else ()
        return len(shape) == 3 and str(shape[:2]) in sizes and is_concrete_int(shape[2])

    if all(node in pad_of or holds_tokens(node.meta.get("val")) for node in live):
        return [pad_of.get(node, 0) for node in live]
    return None


def _computed_from(graph: Graph, inputs: Sequence[fx.Node]) -> set[fx.Node]:
    """What depends on the values of `inputs`, and not just on their sizes."""
    found = set(inputs)
    for node in graph.graph.nodes:
        if not isinstance(node.meta.get("val"), torch.SymInt) and found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def _role(node: fx.Node, graph: Graph, from_data: bool) -> Role:
    batch = {each.meta["val"].shape[0].node.expr for each in graph.inputs}
    value: Any = node.meta.get("val")
    if isinstance(value, Tensor):
        axes = [axis for axis, size in enumerate(value.shape) if batch & set(free_symbols(size))]
        if not axes:
            return None if from_data else SHARED
        size: Any = value.shape[axes[0]]
        return axes[0] if len(axes) == 1 and size.node.expr in batch else None
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return None if from_data else SHARED
    if not batch & value.node.expr.free_symbols:
        return SHARED
    is_multiple = isinstance(value, torch.SymInt) and any(
        not batch & (value.node.expr / size).free_symbols for size in batch
    )
    return PER_SAMPLE if is_multiple else None


def _module(source: Graph, inputs: Sequence[fx.Node], work: Sequence[fx.Node], result: Any) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"live_{position}") for position, node in enumerate(inputs)}
    for node, placeholder in copies.items():
        placeholder.meta["val"] = node.meta.get("val")

    def copy_of(node: fx.Node) -> fx.Node:
        """Constants, and what every stage makes for itself, are copied where they are first needed."""
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node in work:
        copy_of(node)
    graph.output(fx.map_arg(result, copy_of))
    names = [node.target for node in graph.nodes if node.op in ("get_attr", "call_module")]
    used = {name: source.constants[name] for name in names}
    # Moving a module to a device changes it in place.
    used |= {name: copy.deepcopy(value) for name, value in used.items() if isinstance(value, nn.Module)}
    return fx.GraphModule(used, graph)
