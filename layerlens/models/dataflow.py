"""Records which operation fed which in one forward pass, and the multiply-adds (MACs) of each."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

TO_PROBABILITIES = ("_softmax", "sigmoid", "sigmoid_")


def _macs(operation: Any, arguments: Sequence[Any], keywords: dict[str, Any], result: Any) -> int:
    if "_scaled_dot_product" in operation.__name__:
        # torch's own table lacks the CPU's fused attention.
        query, key, value = arguments[:3]
        return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if operation.__name__.startswith("mkldnn_rnn_layer"):
        weights = [tensor for tensor in tree_leaves(arguments[1:3]) if isinstance(tensor, Tensor) and tensor.ndim == 2]
        return arguments[0].shape[:-1].numel() * sum(weight.numel() for weight in weights)
    flops = flop_registry.get(operation.overloadpacket)
    return flops(*arguments, **keywords, out_val=result) // 2 if flops else 0


class Dataflow(TorchDispatchMode):
    """Operation 0 is the main input. Later ones are numbered as they run."""

    def __init__(self, main_input: Tensor) -> None:
        super().__init__()
        self.macs, self.total = [0], 0
        self.parents: list[list[int]] = [[]]
        self.names = ["input"]
        self._first_reader: dict[int, int] = {}
        self._last_writer = {main_input.untyped_storage().data_ptr(): 0}

    def producer(self, tensor: Tensor) -> int | None:
        return self._last_writer.get(tensor.untyped_storage().data_ptr())

    def has_read(self, weight: Tensor, until: int | None) -> bool:
        """Whether an operation up to number `until` has used `weight`."""
        return self._first_reader.get(weight.untyped_storage().data_ptr(), len(self.macs)) <= (until or 0)

    def logits_behind(self, operation: int | None) -> int | None:
        """The operation that fed this one if it is a softmax or a sigmoid, and otherwise itself."""
        if operation and self.names[operation] in (*TO_PROBABILITIES, "_log_softmax"):
            return self.parents[operation][0]
        return operation

    def __torch_dispatch__(self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not getattr(operation, "is_view", False):
            read = list(_dense_tensors((args, kwargs)))
            self.parents.append([parent for parent in map(self.producer, read) if parent is not None])
            self.names.append(operation.overloadpacket.__name__)
            for tensor in read:
                self._first_reader.setdefault(tensor.untyped_storage().data_ptr(), len(self.macs))
            self.macs.append(_macs(operation, args, kwargs or {}, result))
            self.total += self.macs[-1]
            for tensor in _dense_tensors(result):
                self._last_writer[tensor.untyped_storage().data_ptr()] = len(self.macs) - 1
        return result

    def needed_by(self, operations: Sequence[int | None]) -> np.ndarray:
        """A mask (operations so far, `operations`) of what each of `operations` depends on."""
        needed = np.zeros((len(self.macs), len(operations)), bool)
        for column, operation in enumerate(operations):
            needed[operation or 0, column] = True
        for operation in reversed(range(len(self.macs))):
            needed[self.parents[operation]] |= needed[operation]
        return needed

    def bottlenecks(self, output: int | None) -> set[int]:
        """The operations that all information passes through on its way from the main input to `output`."""
        carries = np.zeros(len(self.macs), bool)
        carries[0] = True
        bypassed = np.zeros(len(self.macs), bool)
        for operation in np.flatnonzero(self.needed_by([output])):
            if sources := [parent for parent in self.parents[operation] if carries[parent]]:
                carries[operation] = True
                bypassed[min(sources) + 1 : operation] = True
        return set(np.flatnonzero(carries & ~bypassed).tolist())


def assign_stages(needed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From a mask (operations in running order, taps): each operation's stage, and whether one tap alone needs it.

    Shared operations keep their order, so a stage ends with the last one that its tap needs.
    """
    private, first = needed.sum(axis=1) == 1, needed.argmax(axis=1)
    shared_first = np.where(needed.sum(axis=1) > 1, first, needed.shape[1] - 1)
    return np.where(private, first, np.minimum.accumulate(shared_first[::-1])[::-1]), private


def _dense_tensors(values: Any) -> Iterable[Tensor]:
    return (v for v in tree_leaves(values) if isinstance(v, Tensor) and v.layout == torch.strided and v.numel())
