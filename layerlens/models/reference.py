"""Made-up inputs and a model's answers to them. Weights alone do not show that its code is unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from layerlens.files.arrays import write_arrays
from layerlens.files.tensors import read_own_tensors
from layerlens.models.entry import Entry, Tap, copied
from layerlens.models.exits import Site
from layerlens.models.signature import Inputs, Padding, Signature

SAMPLES = 3
# The relative difference that another processor or library version can explain.
SAME_MODEL = 2e-3


@dataclass(frozen=True)
class Reference:
    """`answers` has the pooled features at each tap, and the model's outputs."""

    inputs: Inputs
    answers: dict[str, Tensor]

    @classmethod
    def of(cls, entry: Entry, sites: Sequence[Site], example: Inputs) -> "Reference":
        inputs = _made_up(entry.signature, copied(example, SAMPLES))
        return cls(inputs, _answers(entry, sites, inputs))

    @classmethod
    def read(cls, path: Path) -> "Reference":
        stored = read_own_tensors(path)
        count = sum(name.startswith("input") for name in stored)
        inputs = tuple(stored.pop(f"input{position}") for position in range(count))
        return cls(inputs, stored)

    def write(self, path: Path) -> None:
        write_arrays(path, {f"input{position}": x for position, x in enumerate(self.inputs)} | self.answers)

    def is_reproduced_by(self, entry: Entry, sites: Sequence[Site]) -> bool:
        try:
            found = _answers(entry, sites, self.inputs)
            return all(is_close(answer, self.answers[name]) for name, answer in found.items())
        except Exception:  # Other code can lack a tapped module, or raise anything.
            return False


def is_close(now: Tensor, then: Tensor, tolerance: float = SAME_MODEL) -> bool:
    now, then = now.double().nan_to_num(0, 0, 0), then.double().nan_to_num(0, 0, 0)
    return now.shape == then.shape and bool((now - then).norm() <= tolerance * then.norm())


def _answers(entry: Entry, sites: Sequence[Site], inputs: Inputs) -> dict[str, Tensor]:
    outputs = [Tap("output", f"outputs.{index}") for index in range(len(entry.outputs))]
    tensors = entry.tapped([*(site.tap for site in sites), *outputs], copied(inputs))
    keep = entry.signature.real_tokens(inputs)
    answers = {tap.module: tensor.float() for tap, tensor in zip(outputs, tensors[len(sites) :], strict=True)}
    for site, tensor in zip(sites, tensors, strict=False):
        answers[f"{'before' if site.tap.before else 'after'}/{site.tap.module}"] = site.layout.pool(tensor, keep)
    return answers


def _made_up(signature: Signature, example: Inputs) -> Inputs:
    """Seeded noise in the range of each input, so that a run's heads hold none of the user's samples."""
    random, inputs = torch.Generator().manual_seed(0), []
    for position, tensor in enumerate(example):
        finite = tensor.double().nan_to_num(0, 0, 0)
        low, high = finite.min(), finite.max()
        noise = low + (high - low) * torch.rand(tensor.shape, generator=random, dtype=torch.float64)
        if isinstance(signature.token_mask, Padding) and position == signature.token_mask.position:
            inputs.append(tensor)
        elif tensor.is_floating_point():
            inputs.append(noise.to(tensor.dtype))
        else:
            # One number per sample is a length, which a model may want sorted.
            inputs.append((high.expand(tensor.shape) if tensor.ndim == 1 else noise.round()).to(tensor.dtype))
    if signature.pads:
        return signature.arrange(dict(zip(signature.names, inputs, strict=True)), range(SAMPLES))
    return tuple(inputs)
