"""A model with its taps chosen, described and priced."""

import copy
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor, nn

from layerlens.analysis.costs import Costs
from layerlens.errors import LayerlensError
from layerlens.heads.modules import LinearHead
from layerlens.limits import require_within_limit
from layerlens.models.anchors import choose_taps, exit_taps, final_features
from layerlens.models.entry import Entry, Inputs, Tap, observable
from layerlens.models.pooling import find_layout
from layerlens.models.survey import Survey


class TappedModel:
    """Works on a copy of `model`, in eval mode and float32, on the device of `example`.

    With no `names`, a model that returns several tensors is taken to have exits of its own.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        names: str | Sequence[str] | None = None,
        keywords: Sequence[str] | None = None,
    ) -> None:
        if isinstance(model, torch.jit.ScriptModule):
            raise LayerlensError("A TorchScript module cannot be tapped. Pass the torch.nn.Module that it came from.")
        model = copy.deepcopy(model).to(example[0].device, torch.float32).eval().requires_grad_(False)
        pair, self.example = (tuple(x[torch.arange(count) % len(x)] for x in example) for count in (2, 3))
        with observable():
            self.entry = _enter(model, pair, keywords)
            survey, larger = Survey(self.entry, pair), Survey(self.entry, self.example)
        self.outputs: list[Tensor] = larger.outputs
        names = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
        self.has_exits = names is None and len(self.outputs) > 1
        if self.has_exits:
            _check_exits(self.outputs, len(self.example[0]), survey.deepest)
        else:
            self.outputs = [self.outputs[survey.deepest[0]]]
        self.taps = exit_taps(survey) if self.has_exits else choose_taps(survey, names)
        require_within_limit("layers", len(self.taps))
        self.end = Tap("output", f"outputs.{len(self.outputs) - 1}") if self.has_exits else survey.end
        self.layouts = [find_layout(tap, survey, larger) for tap in self.taps]
        self.stage_macs, self.branch_macs, self.plain_macs = survey.macs([*self.taps, self.end])
        self.reaches_end = self.has_exits or self.taps[-1] == final_features(survey)
        outputs = (call.output.shape for call in survey.calls if call.output)
        self.activation_bytes = 4 * max(map(prod, outputs)) // survey.batch

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(tap.name for tap in self.taps)

    def own_heads(self) -> list[nn.Module]:
        """For a model with exits: what turns each tapped tensor into that exit's logits."""
        return [
            LinearHead.of(self.entry.get_submodule(tap.module)) if tap.before else nn.Identity() for tap in self.taps
        ]

    def costs(self, heads: Sequence[nn.Module]) -> Costs:
        """MACs per sample, with these heads on the taps."""
        head_macs = self.branch_macs + [getattr(head, "macs", 0) for head in heads]
        plain = self.stage_macs.sum() + head_macs[-1] if self.reaches_end else self.plain_macs
        return Costs(tuple(self.stage_macs.tolist()), tuple(head_macs.tolist()), max(1.0, float(plain)), "MACs")


def _enter(model: nn.Module, example: Inputs, keywords: Sequence[str] | None) -> Entry:
    try:
        entry = Entry(model, tuple(tensor.clone() for tensor in example), keywords)
    except Exception as error:  # The user's forward can raise anything.
        shapes = ", ".join(f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)}" for x in example)
        raise LayerlensError(f"The model failed on a batch of {shapes}. {type(error).__name__}: {error}") from error
    if not entry.output_paths:
        raise LayerlensError("The model returned no tensor. It must return logits, or a list with those of each exit.")
    return entry


def _check_exits(outputs: list[Tensor], samples: int, deepest: list[int]) -> None:
    shapes = [tuple(output.shape) for output in outputs]
    if len(set(shapes)) > 1 or len(shapes[0]) > 2 or shapes[0][:1] != (samples,):
        raise LayerlensError(
            f"Expected every exit to give logits of one shape (samples, classes), but for {samples} samples the "
            f"model returned {', '.join(map(str, shapes))}. Return only the exits, or name modules with --taps."
        )
    if len(outputs) - 1 not in deepest:
        raise LayerlensError(
            f"The exits must be returned from earliest to last, but number {deepest[0]} is the deepest."
        )
