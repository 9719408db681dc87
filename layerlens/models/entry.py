"""One calling convention for every model, and the points at which it can be tapped."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from layerlens.errors import LayerlensError
from layerlens.models.signature import Inputs, Signature

# The keys that lead to a tensor inside tuples, lists and dicts.
KeyPath = tuple[Any, ...]
# Takes a tap's position and its tensor, and must copy what it keeps.
Visit = Callable[[int, Tensor], None]


def tensor_paths(value: Any) -> list[KeyPath]:
    if isinstance(value, Tensor):
        return [()]
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    return [(key, *path) for key, item in items for path in tensor_paths(item)]


def follow(value: Any, path: KeyPath) -> Any:
    return reduce(getitem, path, value)


def copied(inputs: Inputs, count: int | None = None) -> Inputs:
    """On the CPU, for a model that may overwrite them. Samples are dropped or repeated to make `count`."""
    rows = torch.arange(count or len(inputs[0])) % len(inputs[0])
    return tuple(tensor.cpu()[rows] for tensor in inputs)


@dataclass(frozen=True)
class Tap:
    """The tensor at `path` in the output of `module`, or that module's first argument."""

    name: str
    module: str
    path: KeyPath = ()
    before: bool = False


@contextmanager
def observable() -> Iterator[None]:
    """For this thread: no gradients, and no fast path of nn.Transformer, which hides its layers' work."""
    # torch takes no fast path under any function mode.
    with torch.no_grad(), BaseTorchFunctionMode():
        yield


class Entry(nn.Module):
    """A copy of `model`, on the CPU, in eval mode and float32, that is called on a tuple of tensors.

    Each tensor that the model returns passes through a module of `outputs`, where it can be tapped like any other.
    """

    def __init__(self, model: nn.Module, signature: Signature, example: Inputs) -> None:
        super().__init__()
        if isinstance(model, torch.jit.ScriptModule):
            raise LayerlensError("A TorchScript module cannot be tapped. Pass the torch.nn.Module that it came from.")
        self.model = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
        self.signature = signature
        try:
            with observable():
                self.output_paths = tensor_paths(signature.call(self.model, copied(example, 2)))
        except Exception as error:  # The user's forward can raise anything.
            given = ", ".join(
                f"{each.dtype} {tuple(x.shape)} as `{each.name}`"
                for each, x in zip(signature.inputs, example, strict=True)
            )
            message = f"The model failed on a batch of {given}. {type(error).__name__}: {error}"
            if "channel" in str(error) and example[0].ndim == 4:
                message += ". Images are read as grey if --mean and --std are one number each, and otherwise as RGB."
            raise LayerlensError(message) from error
        if not self.output_paths:
            raise LayerlensError("The model returned no tensor. It must return logits, or a list of each exit's.")
        self.outputs = nn.ModuleList(nn.Identity() for _ in self.output_paths)

    def forward(self, inputs: Inputs) -> list[Tensor]:
        result = self.signature.call(self.model, inputs)
        return [output(follow(result, path)) for output, path in zip(self.outputs, self.output_paths, strict=True)]

    def is_bare(self, tap: Tap) -> bool:
        """Whether the tap is on a lone convolution or batch norm, which it keeps from merging with what follows."""
        return not tap.before and isinstance(self.get_submodule(tap.module), nn.Conv2d | nn.BatchNorm2d)

    def show(self, taps: Sequence[Tap], inputs: Inputs, visit: Visit) -> None:
        """Run the whole model, showing each tapped tensor to `visit` before anything can overwrite it."""

        def hook(position: int, _: nn.Module, arguments: Any, output: Any = None) -> None:
            visit(position, arguments[0] if taps[position].before else follow(output, taps[position].path))

        with ExitStack() as hooks, observable():
            for position, tap in enumerate(taps):
                module = self.get_submodule(tap.module)
                register = module.register_forward_pre_hook if tap.before else module.register_forward_hook
                hooks.enter_context(register(partial(hook, position)))
            self(inputs)

    def tapped(self, taps: Sequence[Tap], inputs: Inputs) -> list[Tensor]:
        """A copy of the tensor at each tap."""
        found: dict[int, Tensor] = {}
        self.show(taps, inputs, lambda position, tensor: found.update({position: tensor.clone()}))
        return [found[position] for position in range(len(taps))]
