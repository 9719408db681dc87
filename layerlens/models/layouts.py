"""Which axis of a tapped tensor is which, by what the model does with it, and pooling over the rest."""

from dataclasses import dataclass
from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn

from layerlens.errors import LayerlensError
from layerlens.heads.modules import Grid, Slots, average_down
from layerlens.models.adapters.base import Adapter
from layerlens.models.entry import Tap, copied, follow, tensor_paths
from layerlens.models.survey import CHANNELS_FIRST, Survey

CLEARLY = 1.5
HALF_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Layout:
    """`shape` is one sample's, channels first. `prefix` counts the leading tokens that are not patches."""

    batch_axis: int
    channel_axis: int
    shape: tuple[int, ...]
    prefix: int = 0
    class_token: bool = False
    patches: tuple[int, int] | None = None

    @property
    def plane(self) -> tuple[int, ...] | None:
        """The height and width of the map, or of the patches that its tokens are."""
        return self.shape[1:] if len(self.shape) == 3 else self.patches

    @property
    def is_sequence(self) -> bool:
        return len(self.shape) == 2 and not self.patches

    def channels_second(self, tensor: Tensor) -> Tensor:
        """A view of shape (samples, channels, ...)."""
        return tensor[:, None] if tensor.ndim == 1 else tensor.movedim((self.batch_axis, self.channel_axis), (0, 1))

    def pool(self, tensor: Tensor, keep: Tensor | None = None) -> Tensor:
        """A new float32 tensor (samples, channels). `keep` (samples, tokens) is False at padding."""
        arranged = self.channels_second(tensor)
        if self.class_token:
            arranged = arranged[..., 0]
        if arranged.ndim == 2:
            return arranged.to(torch.float32, copy=True)
        if keep is None or arranged.ndim > 3:
            return arranged[:, :, self.prefix :].mean(tuple(range(2, arranged.ndim)), dtype=torch.float32)
        return _means(arranged, _segment_shares(arranged, keep, 1))[..., 0]

    def to_grid(self, tensor: Tensor, grid: Grid | Slots, keep: Tensor | None = None) -> Tensor:
        """The map averaged down to `grid`, flattened, in float16."""
        if not isinstance(grid, Slots):
            return self.coarse_map(tensor, grid, keep).half().clamp(-HALF_MAX, HALF_MAX).flatten(1)
        arranged = self.channels_second(tensor)
        # Slots that no sample of the batch fills are left off.
        if keep is not None and keep.shape[1] == arranged.shape[2] <= grid.size and _real_come_first(keep):
            tokens = arranged.transpose(1, 2).to(torch.float16, copy=True)
            tokens[~keep] = 0
        else:
            tokens = _means(arranged, self.slot_shares(arranged, keep, grid.size)).transpose(1, 2).half()
        return tokens.clamp_(-HALF_MAX, HALF_MAX).flatten(1)

    def coarse_map(self, tensor: Tensor, grid: Grid, keep: Tensor | None) -> Tensor:
        """Of shape (samples, *grid)."""
        arranged = self.channels_second(tensor)
        if self.patches:
            arranged = arranged[:, :, self.prefix :].unflatten(2, self.patches)
        elif arranged.ndim == 3:
            # As the strong heads of version 1 read a sequence.
            arranged = _means(arranged, _segment_shares(arranged, keep, grid[1]))[:, :, None]
        return average_down(arranged, grid[0], grid[1]).permute(0, 2, 3, 1)

    @staticmethod
    def slot_shares(arranged: Tensor, keep: Tensor | None, slots: int) -> Tensor:
        """Each token's share of each slot, of shape (samples, tokens, slots)."""
        return _segment_shares(arranged, keep, torch.sym_min(slots, arranged.shape[2]), spread=False)  # type: ignore[arg-type]


def _segment_shares(arranged: Tensor, keep: Tensor | None, count: int, spread: bool = True) -> Tensor:
    """Each token's share of `count` equal stretches of its sample's real ones. Fewer are `spread`, or come first."""
    keep = torch.ones_like(arranged[:, 0], dtype=torch.bool) if keep is None else keep
    if (added := arranged.shape[2] - keep.shape[1]) < 0:
        raise LayerlensError(
            f"A tap has {arranged.shape[2]} tokens, but the padding mask has {keep.shape[1]}. "
            "Tap a module that keeps the sequence's length."
        )
    if added:
        # Tokens that the model adds, such as a class token, come first and are never padding.
        keep = nn.functional.pad(keep, (added, 0), value=True)
    lengths = keep.sum(dim=1, keepdim=True).clamp(min=1 if spread else count)
    segment = torch.div((keep.cumsum(dim=1) - 1) * count, lengths, rounding_mode="trunc")
    member = (keep[..., None] & (segment[..., None] == torch.arange(count, device=keep.device))).float()
    return member / member.sum(dim=1, keepdim=True).clamp(min=1)


def _means(arranged: Tensor, shares: Tensor) -> Tensor:
    """Padding may hold NaN, so it is cleared and not only given no share."""
    with torch.autocast(arranged.device.type, enabled=False):
        return arranged.float().masked_fill(shares.sum(dim=2)[:, None] == 0, 0) @ shares


def _real_come_first(keep: Tensor) -> bool:
    """Only asked on a CPU, since any other device would have to be waited for."""
    return keep.is_cpu and bool((keep[:, :-1] >= keep[:, 1:]).all())


def find_layout(tap: Tap, survey: Survey, larger: Survey, adapter: Adapter) -> Layout:
    """`larger` is a survey of another batch size, which tells the batch axis from the others."""
    shape, other = survey.seen(tap).shape, larger.seen(tap).shape
    growing = [axis for axis, sizes in enumerate(zip(shape, other, strict=False)) if sizes[0] != sizes[1]]
    if shape == (survey.batch,) and tap.module.startswith("outputs."):
        return Layout(0, 1, (1,))
    if len(shape) < 2 or len(growing) != 1 or shape[growing[0]] != survey.batch:
        raise LayerlensError(
            f"The tap {tap.name!r} gives shape {shape} for {survey.batch} samples, "
            "which is not one set of features per sample. Tap another module."
        )
    rest = [axis for axis in range(len(shape)) if axis != growing[0]]
    is_first = len(rest) == 1 or _channels_first(tap, survey, adapter, rest[0], rest[-1])
    channels = rest[0] if is_first else rest[-1]
    sample = (shape[channels], *(shape[axis] for axis in rest if axis != channels))
    if len(shape) != 3:
        return Layout(growing[0], channels, sample)
    prefix = adapter.prefix_tokens(survey, survey.seen(tap))
    side = isqrt(max(0, sample[-1] - prefix))
    patches = (
        (side, side)
        if survey.inputs[survey.entry.signature.main].ndim == 4 and side**2 == sample[-1] - prefix > 0
        else None
    )
    return Layout(growing[0], channels, sample, prefix, prefix > 0 and adapter.reads_class_token, patches)


def _channels_first(tap: Tap, survey: Survey, adapter: Adapter, first: int, last: int) -> bool:
    """Whether the channels are on the axis `first`, and not on `last`."""
    seen = survey.seen(tap)
    writer = seen.writer
    widths = ("out_channels", "num_features", "out_features", "embedding_dim", "hidden_size")
    width = next((getattr(writer, name) for name in widths if hasattr(writer, name)), None)
    if (seen.shape[first] == width) != (seen.shape[last] == width):
        return seen.shape[first] == width
    if writer is not None:
        change = _change_from_one_channel(writer, tap, survey)
        on_first, on_last = (change.movedim(axis, 0).flatten(1).sum(dim=1) for axis in (first, last))
        # The change is concentrated along the channels, and spread evenly over the positions.
        peak_first, peak_last = on_first.max() / on_first.mean(), on_last.max() / on_last.mean()
        if max(peak_first / peak_last, peak_last / peak_first) > CLEARLY:
            return bool(peak_first > peak_last)
    if len(seen.shape) == 3:
        return isinstance(writer, nn.Conv1d | nn.BatchNorm1d)
    return not adapter.channels_last


def _change_from_one_channel(writer: nn.Module, tap: Tap, survey: Survey) -> Tensor:
    """The squared change at `tap` when the first channel that `writer` writes is raised."""

    def raise_channel(_: nn.Module, __: Any, output: Any) -> None:
        tensor = follow(output, tensor_paths(output)[0])
        tensor.select(1 if isinstance(writer, CHANNELS_FIRST) else -1, 0).add_(1 + 10 * tensor.abs().max())

    (plain,) = survey.entry.tapped([tap], copied(survey.inputs))
    with writer.register_forward_hook(raise_channel):
        (raised,) = survey.entry.tapped([tap], copied(survey.inputs))
    return (raised.double() - plain).square()
