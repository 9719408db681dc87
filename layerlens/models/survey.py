"""What each module of a model did in one observed forward pass."""

import difflib
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from layerlens.errors import LayerlensError
from layerlens.models.dataflow import TO_PROBABILITIES, Dataflow, assign_stages
from layerlens.models.entry import Entry, KeyPath, Tap, copied, follow, observable, tensor_paths
from layerlens.models.signature import Inputs
from layerlens.trace.outputs import are_probabilities

CHANNELS_FIRST = (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase)
CHANNELS_LAST = (nn.Linear, nn.Embedding, nn.RNNBase)


@dataclass(frozen=True)
class Seen:
    """A tensor in the pass. `writer` is the last layer with weights to run before it, and `macs` the total so far."""

    path: KeyPath
    shape: tuple[int, ...]
    operation: int | None
    macs: int
    writer: nn.Module | None


@dataclass(frozen=True)
class Call:
    name: str
    module: nn.Module
    argument: Seen | None
    output: Seen | None
    macs: int


class Survey:
    """`calls` are in the order in which they finished."""

    def __init__(self, entry: Entry, inputs: Inputs) -> None:
        self.entry, self.inputs, self.batch = entry, inputs, len(inputs[0])
        self.calls: list[Call] = []
        inputs = copied(inputs)
        self.flow = Dataflow(inputs[entry.signature.main])
        self._open: list[tuple[Seen | None, int]] = []
        self._writer: nn.Module | None = None
        with ExitStack() as hooks, observable(), self.flow:
            for name, module in list(entry.named_modules())[1:]:
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            self.outputs = entry(inputs)
        self.counts = Counter(call.name for call in self.calls)
        self.named = {call.name: call for call in self.calls}
        returned = [Tap("output", f"outputs.{index}") for index in range(len(self.outputs))]
        depths = np.array(self.flow.macs) @ self.flow.needed_by([self.seen(tap).operation for tap in returned])
        # Of several outputs, the full model's is the one that takes the most work.
        self.deepest = np.flatnonzero(depths == depths.max()).tolist()
        self.end = returned[self.deepest[0]]

    def _see(self, value: Any) -> Seen | None:
        if not (paths := tensor_paths(value)):
            return None
        tensor = follow(value, paths[0])
        return Seen(paths[0], tuple(tensor.shape), self.flow.producer(tensor), self.flow.total, self._writer)

    def _enter(self, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        self._open.append((self._see(arguments[:1]), self.flow.total))

    def _leave(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(module, CHANNELS_FIRST + CHANNELS_LAST):
            self._writer = module
        argument, macs_before = self._open.pop()
        self.calls.append(Call(name, module, argument, self._see(output), self.flow.total - macs_before))

    def seen(self, tap: Tap) -> Seen:
        call = self.named[tap.module]
        seen = call.argument if tap.before else call.output
        assert seen is not None
        return seen

    def gives_probabilities(self, tap: Tap) -> bool:
        """For a tap on one of the model's outputs."""
        if self.flow.names[self.seen(tap).operation or 0] in TO_PROBABILITIES:
            return True
        output = self.outputs[int(tap.module.removeprefix("outputs."))]
        return output.ndim == 2 and output.shape[1] > 1 and are_probabilities(output.float().numpy())

    def tap(self, name: str) -> Tap:
        """A tap on the output of the model's submodule `name`, which must run exactly once."""
        module = f"model.{name}"
        if (count := self.counts[module]) != 1:
            known = [known for known, _ in self.entry.model.named_modules()]
            if name not in known:
                near = difflib.get_close_matches(name, known, cutoff=0) if len(known) > 1 else ["none"]
                raise LayerlensError(f"The model has no module {name!r}. The nearest names: {', '.join(near)}.")
            times = f"{count} times" if count else "never"
            raise LayerlensError(f"The module {name!r} is called {times} in a pass. Tap one that is called once.")
        if (output := self.named[module].output) is None:
            raise LayerlensError(f"The module {name!r} returns no tensor. Tap another.")
        return Tap(name, module, output.path)

    def macs(self, taps: list[Tap]) -> tuple[np.ndarray, np.ndarray, float]:
        """Per sample, for taps whose last is the full model's output: the backbone up to each of the others
        from the one before, the work that only that tap needs, and all that the full model needs."""
        needed = self.flow.needed_by([self.seen(tap).operation for tap in taps])
        macs = np.array(self.flow.macs) * needed.any(axis=1) / self.batch
        stage, private = assign_stages(needed)
        shared, own = (np.bincount(stage, macs * mask, len(taps))[:-1] for mask in (~private, private))
        return shared, own, float(macs @ needed[:, -1])
