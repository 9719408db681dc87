"""What a model takes: its inputs' names and types, and which of their tokens are padding."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerlens.errors import LayerlensError, some

Inputs = tuple[Tensor, ...]
# From a batch's inputs to a (samples, tokens) mask that is True at real tokens.
TokenMask = Callable[..., Tensor]
# A traced model takes a size of 1 for a special case.
SHORTEST = 2


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    axes: int


@dataclass(frozen=True)
class Padding:
    """The input at `position` is a mask. Its non-zero entries mark either the real tokens or the padding."""

    position: int
    marks_real: bool

    def __call__(self, *inputs: Tensor) -> Tensor:
        marked = inputs[self.position].bool()
        return marked if self.marks_real else ~marked


def looks_like_mask(name: str, tensor: Tensor) -> bool:
    """Like Hugging Face's `attention_mask`, or torch's `padding_mask`."""
    return tensor.ndim == 2 and ("mask" in name or "pad" in name or tensor.dtype == torch.bool)


@dataclass(frozen=True)
class Signature:
    """`options` are constant arguments. `output` is the key of the one output that counts, if there are others.

    `pads` has each input's value at padding, for a model whose sequences may be given any amount of it.
    """

    inputs: tuple[Input, ...]
    by_name: bool = False
    token_mask: TokenMask | None = None
    options: dict[str, Any] = field(default_factory=dict)
    output: str | None = None
    pads: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls,
        model: nn.Module,
        example: Inputs,
        keywords: Sequence[str] | None = None,
        token_mask: TokenMask | None = None,
    ) -> "Signature":
        """`keywords` names the inputs, if they go by name."""
        names = keywords or positional_names(model, len(example))
        inputs = tuple(Input(name, _dtype_of(x), x.ndim) for name, x in zip(names, example, strict=True))
        return cls(inputs, keywords is not None, token_mask or _find_padding(names, example))

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.inputs]

    @property
    def main(self) -> int:
        """The position of the input that carries the sample. A dict can list its mask first."""
        return int(len(self.inputs) > 1 and "mask" in self.inputs[0].name)

    def call(self, model: nn.Module, inputs: Inputs) -> Any:
        named = dict(zip(self.names, inputs, strict=True))
        result = model(**named, **self.options) if self.by_name else model(*inputs, **self.options)
        return result if self.output is None else result[self.output]

    def real_tokens(self, inputs: Inputs) -> Tensor | None:
        return None if self.token_mask is None else self.token_mask(*inputs).bool()

    def lengths(self, inputs: Inputs) -> np.ndarray:
        real = self.real_tokens(inputs)
        return np.ones(len(inputs[0]), int) if real is None else real.sum(dim=1).cpu().numpy()

    def padded_to(self, length: int, inputs: Inputs) -> Inputs:
        return tuple(resized(tensor, length, pad) for tensor, pad in zip(inputs, self.pads or (), strict=True))

    def trimmed(self, inputs: Inputs) -> Inputs:
        """Without the padding that no sample needs."""
        return self.padded_to(int(self.lengths(inputs).max(initial=SHORTEST)), inputs)

    def arrange(self, named: Mapping[str, Any], ids: np.ndarray | range) -> Inputs:
        """The inputs in their order and types. What the model would answer wrongly is refused, by its sample's id."""
        if set(named) != set(self.names):
            raise LayerlensError(f"The run was made with the inputs {some(self.names)}, but got {some(named)}.")
        inputs = tuple(_converted(named[each.name], each, len(ids)) for each in self.inputs)
        for position, (name, tensor) in enumerate(zip(self.names, inputs, strict=True)):
            # A sum is the quickest way to rule both out.
            if tensor.is_floating_point() and not tensor.sum().isfinite():
                # The other inputs can be masks, which hold -inf.
                broken = ~tensor.isfinite() if position == self.main else tensor.isnan()
                _refuse_any(broken.reshape(len(ids), -1).any(dim=1), ids, f"has NaN or infinity in `{name}`")
        if (real := self.real_tokens(inputs)) is not None:
            _refuse_any(~real.any(dim=1), ids, "is all padding, with no real token")
        if real is None or self.pads is None:
            return inputs
        # Padding goes to the right, where it shifts no token's position.
        order = (~real).to(torch.uint8).argsort(dim=1, stable=True)
        moved = [tensor.masked_fill(~real, pad).gather(1, order) for tensor, pad in zip(inputs, self.pads, strict=True)]
        return self.trimmed(tuple(moved))


def resized(tensor: Tensor, length: int, pad: int) -> Tensor:
    """Cut or padded to `length` along its second axis."""
    if length <= tensor.shape[1]:
        return tensor[:, :length]
    return nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, length - tensor.shape[1]), value=pad)


def positional_names(model: nn.Module, count: int) -> list[str]:
    """What the model's `forward` calls its first `count` arguments."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"input{position}" for position in range(len(names), count)]


def _dtype_of(tensor: Tensor) -> str:
    return "float32" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")


def _converted(value: Any, expected: Input, count: int) -> Tensor:
    if not isinstance(value, Tensor) or value.ndim != expected.axes or len(value) != count:
        found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise LayerlensError(
            f"`{expected.name}` must be a tensor with {expected.axes} axes, the first for the samples, but it {found}."
        )
    converted = value.detach().to(getattr(torch, expected.dtype))
    # Whole numbers in place of floats are pixels that were never scaled.
    changes_kind = value.is_floating_point() != converted.is_floating_point()
    changes_values = value.dtype != converted.dtype and not value.is_floating_point() and (converted != value).any()
    if changes_kind or changes_values:
        raise LayerlensError(
            f"`{expected.name}` is {_dtype_of(value)}, but the run was made with {expected.dtype}. "
            "Preprocess it as the run's data was."
        )
    return converted


def _refuse_any(broken: Tensor, ids: np.ndarray | range, fault: str) -> None:
    if broken.any():
        raise LayerlensError(f"Sample {ids[int(broken.nonzero()[0])]} {fault}. Correct it, or leave it out.")


def _find_padding(names: Sequence[str], example: Inputs) -> Padding | None:
    for position, (name, tensor) in enumerate(zip(names, example, strict=True)):
        if len(names) > 1 and (position or "mask" in name) and looks_like_mask(name, tensor):
            return Padding(position, _marks_real(name, tensor))
    return None


def _marks_real(name: str, mask: Tensor) -> bool:
    if mask.is_floating_point() and (mask < 0).any():
        return False  # It is added to the attention scores.
    marked = mask != 0
    by_name = True if name == "attention_mask" else False if "pad" in name else None
    # Most samples start with a real token, and a sample with no padding is commoner than one with nothing else.
    by_start = bool(marked[:, 0].float().mean() > 0.5)
    all_marked, none_marked = int(marked.all(dim=1).sum()), int((~marked).all(dim=1).sum())
    by_rows = None if all_marked == none_marked else all_marked > none_marked
    by_values = by_start if by_start == by_rows else None
    verdicts = {by_name, by_values} - {None}
    if len(verdicts) != 1:
        raise LayerlensError(
            f"Cannot tell whether True in `{name}` marks real tokens or padding. Pass token_mask=, "
            "a function from the inputs to a mask that is True at real tokens."
        )
    return bool(verdicts.pop())
