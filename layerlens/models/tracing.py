"""A model as a graph of torch's operators, from `torch.export`, in which each tap is a node."""

import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from layerlens.models.entry import Entry, Tap, copied
from layerlens.models.signature import Inputs
from layerlens.models.stand_ins import StandIns

aten = torch.ops.aten
# torch.export keeps its state in globals.
EXPORTING = threading.Lock()


class Graph:
    """`nodes` has the node of each tap, and `constants` the tensor or module that a node's target names.

    The batch size is free. So are the inputs' other sizes, except those of images unless `any_image_size` is set:
    they seldom change, and are slow to trace as symbols.
    """

    def __init__(self, entry: Entry, taps: Sequence[Tap], example: Inputs, any_image_size: bool) -> None:
        free = [range(1 if x.ndim >= 4 and not any_image_size else x.ndim) for x in example]
        with EXPORTING:
            program, stand_ins = _export(entry, taps, example, [dict.fromkeys(axes, Dim.AUTO) for axes in free])
            if any(map(_changes_unseen, program.graph.nodes)):
                program = program.run_decompositions({})
            module = program.module()
        self.graph: fx.Graph = module.graph
        self.inputs = self.graph.find_nodes(op="placeholder")
        self.constants = stand_ins.put_back(self.graph)
        # Each tap was copied only to mark its place.
        results = self.graph.output_node().all_input_nodes
        self.nodes: dict[Tap, Any] = {tap: node.args[0] for tap, node in zip(taps, results, strict=True)}
        for node in self.graph.nodes:
            if node.op == "get_attr":
                value = attrgetter(node.target)(module)
                self.constants[node.name], node.target = (
                    value.detach() if isinstance(value, Tensor) else value,
                    node.name,
                )
            elif node.target is aten.view.default:
                # A view that suits contiguous tensors can fail on channels-last ones.
                node.target = aten.reshape.default
        self.signature = entry.signature
        self._shapes = [node.meta["val"].shape for node in self.inputs]
        self._batch = len(example[0])

    def takes(self, inputs: Inputs) -> bool:
        """Whether the model's code would have done the same for inputs of these sizes."""
        symbols, values = [], []
        for shape, tensor in zip(self._shapes, inputs, strict=True):
            for traced, size in zip(shape, (self._batch, *tensor.shape[1:]), strict=True):
                if not is_concrete_int(traced):
                    symbols.append(traced)
                    values.append(size)
                elif int(traced) != size:
                    return False
        return symbols[0].node.shape_env.evaluate_guards_for_args(symbols, values)


class _Watcher:
    """`inside` lists the kinds of module that are running, so it shows where a trace has failed."""

    def __init__(self) -> None:
        self.inside: list[type] = []

    @contextmanager
    def watching(self, entry: Entry, batch: Any) -> Iterator[None]:
        def require_free_batch() -> None:
            if is_concrete_int(batch):
                raise ValueError("its code fixes the batch size, as len(x) does. Write x.shape[0] instead")

        def enter(module: nn.Module, *_: Any) -> None:
            require_free_batch()
            self.inside.append(type(module))

        def leave(*_: Any) -> None:
            require_free_batch()
            self.inside.pop()

        with ExitStack() as hooks:
            for module in entry.modules():
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            yield


class _Tapping(nn.Module):
    def __init__(self, entry: Entry, taps: Sequence[Tap]) -> None:
        super().__init__()
        self.entry, self.taps, self.watcher = entry, taps, _Watcher()

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        with self.watcher.watching(self.entry, inputs[0].shape[0]):
            return self.entry.tapped(self.taps, inputs)


def _export(entry: Entry, taps: Sequence[Tap], example: Inputs, free: list[Any]) -> tuple[ExportedProgram, StandIns]:
    """A kind of module that cannot be traced stays whole, where it holds no tap. Any other failure is raised."""
    tapless = [
        module
        for name, module in entry.named_modules()
        if not any(f".{tap.module}".startswith(f".{name}.") for tap in taps)
    ][1:]
    # Tracing would unroll these for one length.
    whole = {type(module) for module in tapless if isinstance(module, nn.RNNBase)}
    while True:
        tapping = _Tapping(entry, taps)
        stand_ins = StandIns(entry, [module for module in tapless if type(module) in whole], example)
        try:
            with (
                stand_ins.in_place(),
                torch.no_grad(),
                warnings.catch_warnings(action="ignore"),
                redirect_stderr(io.StringIO()),
            ):
                return torch.export.export(
                    tapping, copied(example), dynamic_shapes=(tuple(free),), strict=False
                ), stand_ins
        except Exception:
            suspects = [kind for kind in tapping.watcher.inside if kind not in whole and kind in map(type, tapless)]
            if not suspects:
                raise
            whole.add(suspects[-1])


def _changes_unseen(node: fx.Node) -> bool:
    """Whether it changes a tensor in place for readers that the graph does not link to it, as x[0] = 1 does."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return False
    return not node.users or getattr(node.all_input_nodes[0].target, "is_view", False)
