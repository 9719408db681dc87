"""Modules that cannot be traced. While the rest of the model is, one operator stands in for each of their calls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from layerlens.models.entry import Entry, copied, observable
from layerlens.models.signature import Inputs

_SLOT = torch.empty(0)
_LIBRARY = torch.library.Library("layerlens", "FRAGMENT")
_LIBRARY.define("stand_in(int call, Tensor[] inputs, Tensor[] outputs) -> Tensor[]")
torch.library.register_fake("layerlens::stand_in", lambda call, inputs, outputs: [x.clone() for x in outputs])


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _with_tensors(value: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return tree_map_only(Tensor, lambda _: next(remaining), value)


class _Call(nn.Module):
    """One call of a module, from a list of tensors to a list of tensors."""

    def __init__(self, module: nn.Module, arguments: Any) -> None:
        super().__init__()
        self.module, self.arguments = module, tree_map_only(Tensor, lambda _: _SLOT, arguments)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        positional, named = _with_tensors(self.arguments, tensors)
        with observable():
            return _tensors(self.module(*positional, **named))


class StandIns:
    """For `modules` of `entry`. What they return for `example` shows the shapes of their results."""

    def __init__(self, entry: Entry, modules: Sequence[nn.Module], example: Inputs) -> None:
        self.modules, self.batch = modules, len(example[0])
        self.calls: list[_Call] = []
        self.results: dict[nn.Module, list[Any]] = defaultdict(list)
        with ExitStack() as hooks, observable():
            for module in modules:
                hooks.enter_context(module.register_forward_hook(lambda own, _, out: self.results[own].append(out)))
            if modules:
                entry(copied(example))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        for module in self.modules:
            module.forward = partial(self._stand_in, module)
        try:
            yield
        finally:
            for module in self.modules:
                del module.forward

    def put_back(self, graph: fx.Graph) -> dict[str, Any]:
        """Make `graph` call the modules again. Returns them by the names that it uses."""
        for node in graph.find_nodes(op="call_function", target=torch.ops.layerlens.stand_in.default):
            with graph.inserting_before(node):
                call = graph.create_node("call_module", f"whole_{node.args[0]}", (node.args[1],))
            node.replace_all_uses_with(call)
        return {f"whole_{number}": call for number, call in enumerate(self.calls)}

    def _stand_in(self, module: nn.Module, *positional: Any, **named: Any) -> Any:
        if any(isinstance(leaf, torch.SymInt) for leaf in tree_leaves((positional, named))):
            raise ValueError(f"a {type(module).__name__} cannot be traced, and takes a size")
        inputs, result = _tensors((positional, named)), self.results[module].pop(0)
        symbols: list[Any] = [size for x in reversed(inputs) for size in x.shape if isinstance(size, torch.SymInt)]
        symbol_of = {size.node.hint: size for size in symbols}

        def like(real: Tensor) -> Tensor:
            """A size that equals a free size of the inputs is taken to follow it. There is one batch axis."""
            shape = [size if size == self.batch else symbol_of.get(size, size) for size in real.shape]
            if self.batch in real.shape:
                shape[real.shape.index(self.batch)] = symbol_of[self.batch]
            return torch.empty(shape, dtype=real.dtype)

        self.calls.append(_Call(module, (positional, named)))
        outputs = torch.ops.layerlens.stand_in(len(self.calls) - 1, inputs, list(map(like, _tensors(result))))
        return _with_tensors(result, outputs)
