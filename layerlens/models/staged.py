"""StagedModel: a model cut into stages. Extraction, timing and the runtime all run it."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from layerlens import onednn
from layerlens.devices import CPU
from layerlens.errors import LayerlensError, first_line
from layerlens.models.cutting import Stage, cut
from layerlens.models.entry import Entry, Tap, Visit, copied
from layerlens.models.optimising import move, optimise
from layerlens.models.signature import Inputs
from layerlens.models.tracing import Graph
from layerlens.progress import note

TOLERANCE = 1e-3
EXAMPLE_SAMPLES = 3
# A graph that takes these, and a longer sequence, takes all between.
SHORT_LENGTHS = (2, 3, 4, 5, 8, 9)


class CannotCut(LayerlensError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The model cannot be cut at its taps, so it cannot exit early. Tracing it gave: {reason}")
        self.reason = reason


class StagedModel:
    """`entry` in one stage per tap, each of which can be run or skipped on its own.

    The stages are traced, optimised and checked against the untouched model on the CPU, where no reduced precision
    such as TF32 blurs the comparison. Only then do they move to `device`.

    A model that cannot be cut has the reason in `why_whole`. It still shows every tap, but always runs to its end.
    """

    def __init__(
        self,
        entry: Entry,
        taps: Sequence[Tap],
        example: Inputs,
        dtype: torch.dtype,
        device: torch.device,
        graph: Graph | None = None,
    ) -> None:
        self.entry, self.signature, self.taps = entry, entry.signature, taps
        self.example, self.dtype, self.device = copied(example, EXAMPLE_SAMPLES), dtype, device
        self.why_whole: str | None = None
        self.is_optimised = True
        self._cuts: list[tuple[Graph, list[Stage]]] = []
        self._by_sizes: dict[tuple[torch.Size, ...], list[Stage]] = {}
        self._for_any_length: list[Stage] | None = None
        self._cutting = threading.Lock()
        try:
            self._cut(self.example, graph)
        except CannotCut as refusal:
            self.why_whole = refusal.reason

    def at(self, taps: Sequence[Tap]) -> "StagedModel":
        """The same model, cut at only some of its taps."""
        return StagedModel(self.entry, taps, self.example, self.dtype, self.device, self._cuts[0][0])

    def stages(self, inputs: Inputs) -> list[Stage]:
        """The model is cut again for sizes at which its code takes another path."""
        if self.why_whole:
            raise CannotCut(self.why_whole)
        sizes = tuple(tensor.shape[1:] for tensor in inputs)
        if sizes not in self._by_sizes:
            with self._cutting:
                fitting = [stages for graph, stages in self._cuts if graph.takes(inputs)]
                self._by_sizes[sizes] = fitting[0] if fitting else self._cut(inputs)
        return self._by_sizes[sizes]

    def mixes_lengths(self, stages: list[Stage]) -> bool:
        """Whether the samples that wait for any of these stages may be given another length."""
        return stages is self._for_any_length

    @contextmanager
    def running(self) -> Iterator[None]:
        """The modes that stages must be called in."""
        is_reduced = self.dtype != torch.float32
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype if is_reduced else None, enabled=is_reduced):
            yield

    def start(self, inputs: Inputs) -> Inputs:
        """The live values before the first stage."""
        layout = torch.channels_last if self.is_optimised and not self.why_whole else torch.contiguous_format
        return tuple(tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor for tensor in inputs)

    def run(self, inputs: Inputs, visit: Visit, count: int | None = None) -> None:
        """Show the first `count` taps to `visit`. The model may overwrite `inputs`."""
        stages = None if self.why_whole else self.stages(inputs)
        with self.running():
            if stages is None:
                self._whole.show(self.taps[:count], self.start(inputs), visit)
            else:
                _run(stages[:count], self.start(inputs), visit)

    @cached_property
    def _whole(self) -> Entry:
        return self.entry if self.device == CPU else copy.deepcopy(self.entry).to(self.device)

    @torch.inference_mode(False)
    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _cut(self, inputs: Inputs, graph: Graph | None = None) -> list[Stage]:
        try:
            graph = graph or Graph(self.entry, self.taps, copied(inputs, EXAMPLE_SAMPLES), bool(self._cuts))
            # Another batch size than was traced, so that a graph which depends on it fails.
            stages = self._checked_stages(graph, copied(inputs, EXAMPLE_SAMPLES - 1))
        except Exception as error:  # Tracing runs the user's code on stand-ins, which can raise anything.
            raise CannotCut(first_line(error)) from error
        if (self.dtype, self.device) != (torch.float32, CPU):
            stages = self._build(graph, self.dtype, self.device)
        if self.signature.pads and not self._cuts and all(stage.pads for stage in stages[:-1]):
            fits_all = all(graph.takes(self.signature.padded_to(length, inputs)) for length in SHORT_LENGTHS)
            self._for_any_length = stages if fits_all else None
        self._cuts.append((graph, stages))
        return stages

    def _checked_stages(self, graph: Graph, inputs: Inputs) -> list[Stage]:
        expected = self.entry.tapped(self.taps, copied(inputs))

        def compare(position: int, ours: Tensor) -> None:
            theirs = expected[position]
            allowed = TOLERANCE * theirs.nan_to_num(0, 0, 0).abs().max().item()
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, allowed, equal_nan=True):
                raise ValueError(f"its traced form gives other values at {self.taps[position].name}")

        def checked() -> list[Stage]:
            stages = self._build(graph, torch.float32, CPU)
            _run(stages, self.start(copied(inputs)), compare)
            return stages

        try:
            return checked()
        except Exception as error:
            self.is_optimised = False
            stages = checked()
            note(f"The model runs without layerlens's optimisations, which failed with {first_line(error)}")
            return stages

    def _build(self, graph: Graph, dtype: torch.dtype, device: torch.device) -> list[Stage]:
        stages = cut(graph, self.taps)
        for stage in stages:
            for module in (stage.body, stage.branch):
                if self.is_optimised:
                    optimise(module, dtype, onednn.supports(device, dtype))
                if device != CPU:
                    move(module, device)
        return stages


def _run(stages: Sequence[Stage], live: Inputs, visit: Visit) -> None:
    for position, stage in enumerate(stages):
        live = stage.body(*live)
        visit(position, stage.branch(*live))
