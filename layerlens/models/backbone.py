"""The one way of running a model from tap to tap."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from layerlens.models.entry import Entry, Inputs, Tap, observable, run_with_hooks
from layerlens.models.fusion import optimise
from layerlens.models.graph import Stage, cut, trace_taps

TOLERANCE = 1e-3

Visit = Callable[[int, Tensor], None]


class Backbone:
    """A model cut into `stages`, one per tap, each of which can be run or skipped on its own.

    Cutting is checked against the untouched model on `example`. A model that cannot be cut has no stages
    and the reason in `why_whole`; it still shows every tap, but always runs to its end.
    """

    def __init__(self, entry: Entry, taps: Sequence[Tap], example: Inputs, dtype: torch.dtype) -> None:
        self.entry, self.taps, self.device = entry, taps, example[0].device
        self.stages: list[Stage] = []
        self.why_whole: str | None = None
        self.dtype, self.channels_last = torch.float32, False
        expected = self._tapped(example)
        for optimised in (True, False):
            try:
                self.stages, self.channels_last = self._cut(optimised), optimised
                for tap, ours, theirs in zip(taps, self._tapped(example), expected, strict=True):
                    if not torch.allclose(ours, theirs, 0, TOLERANCE * theirs.nan_to_num(0, 0, 0).abs().max().item()):
                        raise ValueError(f"its traced form gives other values at {tap.name}")
                self.why_whole = None
                break
            except Exception as error:  # Tracing runs the user's code on stand-ins, which can raise anything.
                self.stages, self.channels_last = [], False
                self.why_whole = f"{type(error).__name__}: {error}".splitlines()[0]
        self.dtype = dtype
        for layer in nn.ModuleList(self.stages).modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(dtype)

    def _cut(self, optimised: bool) -> list[Stage]:
        with observable():
            graph = trace_taps(copy.deepcopy(self.entry), self.taps)
            if optimised:
                optimise(graph, self.device)
        return cut(graph, self.entry.arity)

    def _tapped(self, inputs: Inputs) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        self.run(tuple(tensor.clone() for tensor in inputs), lambda at, tensor: found.update({at: tensor.clone()}))
        return [found[index] for index in range(len(self.taps))]

    @contextmanager
    def running(self) -> Iterator[None]:
        """The modes that stages must be called in."""
        with observable(), torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            yield

    def start(self, inputs: Inputs) -> Inputs:
        """The live tensors before the first stage."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return tuple(tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor for tensor in inputs)

    def run(self, inputs: Inputs, visit: Visit, count: int | None = None) -> None:
        """Show the first `count` taps to `visit`, which must copy what it keeps."""
        with self.running():
            live = self.start(inputs)
            if not self.stages:
                run_with_hooks(self.entry, self.taps[:count], live, visit)
            for index, stage in enumerate(self.stages[:count]):
                live = stage.body(*live)
                visit(index, stage.branch(*live))
