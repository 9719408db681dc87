"""One calling convention for every model, and the points at which it can be tapped."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

Inputs = tuple[Tensor, ...]
# The keys that lead to a tensor inside tuples, lists and dicts.
KeyPath = tuple[Any, ...]


def tensor_paths(value: Any) -> list[KeyPath]:
    if isinstance(value, Tensor):
        return [()]
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    return [(key, *path) for key, item in items for path in tensor_paths(item)]


def follow(value: Any, path: KeyPath) -> Any:
    return reduce(getitem, path, value)


@dataclass(frozen=True)
class Tap:
    """The tensor at `path` in the output of `module`, or that module's first argument."""

    name: str
    module: str
    path: KeyPath = ()
    before: bool = False

    def pick(self, arguments: tuple[Any, ...], output: Any) -> Any:
        return arguments[0] if self.before else follow(output, self.path)


class Entry(nn.Module):
    """Calls `model` on a tuple of tensors, and passes each tensor that it returns through a module of
    `outputs`, where it can be tapped like any other. `keywords` names the inputs, if they go by name."""

    def __init__(self, model: nn.Module, example: Inputs, keywords: Sequence[str] | None) -> None:
        super().__init__()
        self.model, self.keywords, self.arity = model, keywords, len(example)
        self.output_paths = tensor_paths(self.call(example))
        self.outputs = nn.ModuleList(nn.Identity() for _ in self.output_paths)

    def call(self, inputs: Inputs) -> Any:
        values = [inputs[position] for position in range(self.arity)]
        return self.model(**dict(zip(self.keywords, values, strict=True))) if self.keywords else self.model(*values)

    def forward(self, inputs: Inputs) -> list[Tensor]:
        result = self.call(inputs)
        return [output(follow(result, path)) for output, path in zip(self.outputs, self.output_paths, strict=True)]


@contextmanager
def observable() -> Iterator[None]:
    """No gradients, and no fast path of nn.Transformer, which hides its layers' work and nests their outputs."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def run_with_hooks(entry: Entry, taps: Sequence[Tap], inputs: Inputs, visit: Callable[[int, Tensor], None]) -> None:
    """Run the whole model, showing each tapped tensor to `visit` before anything can overwrite it."""
    with ExitStack() as hooks:
        for index, tap in enumerate(taps):

            def hook(_: nn.Module, arguments: Any, output: Any = None, index: int = index) -> None:
                visit(index, taps[index].pick(arguments, output))

            module = entry.get_submodule(tap.module)
            hooks.enter_context(
                (module.register_forward_pre_hook if tap.before else module.register_forward_hook)(hook)
            )
        entry(inputs)
