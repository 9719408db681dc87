"""A model made ready to turn batches into rows of pooled features."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from layerlens.analysis.costs import Costs
from layerlens.analysis.inputs import UNLABELLED
from layerlens.analysis.softmax import read_softmax
from layerlens.data.loaders import TokenMask, real_tokens
from layerlens.files.arrays import write_arrays
from layerlens.files.tensors import read_own_tensors
from layerlens.models.backbone import Backbone
from layerlens.models.entry import Inputs
from layerlens.models.exits import Exit
from layerlens.models.pooling import Grid
from layerlens.models.tapped import TappedModel
from layerlens.models.timing import time_stages

# The relative difference that another device or library version can explain, by precision.
SAME_MODEL = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}


POOLED, GRIDS = "pooled", "grids"


class Extractor:
    """A `pooled` row holds each tap's features, then the class and confidence from the model's own classifier.

    A `grids` row holds a coarse copy of the map at each tap in `grids`.
    """

    def __init__(
        self,
        tapped: TappedModel,
        dtype: torch.dtype,
        token_mask: TokenMask | None,
        grids: dict[int, Grid] | None = None,
    ) -> None:
        self.tapped, self.token_mask, self.grids = tapped, token_mask, grids or {}
        self.backbone = Backbone(tapped.entry, [*tapped.taps, tapped.end], tapped.example, dtype)
        self.device = self.backbone.device
        self.classifies = not tapped.has_exits and tapped.outputs[0].ndim == 2 and tapped.outputs[0].shape[1] > 1
        self.names = [*tapped.names, "classifier"][: len(tapped.taps) + self.classifies]
        self.widths = [*(layout.shape[0] for layout in tapped.layouts), 2][: len(self.names)]

    def __call__(self, inputs: Inputs, kinds: Sequence[str] = (POOLED,)) -> dict[str, Tensor]:
        keep, layouts = real_tokens(self.token_mask, inputs), self.tapped.layouts
        columns: dict[str, dict[int, Tensor]] = {kind: {} for kind in kinds}

        def visit(index: int, tensor: Tensor) -> None:
            if GRIDS in kinds and index in self.grids:
                columns[GRIDS][index] = layouts[index].to_grid(tensor, self.grids[index], keep)
            if POOLED in kinds and index < len(layouts):
                columns[POOLED][index] = layouts[index].pool(tensor, keep)
            elif POOLED in kinds:
                confidence, prediction = tensor.float().softmax(dim=1).max(dim=1)
                columns[POOLED][index] = torch.column_stack([prediction, confidence])

        self.backbone.run(inputs, visit, len(self.names) if POOLED in kinds else max(self.grids) + 1)
        return {kind: torch.cat([found[at] for at in sorted(found)], dim=1) for kind, found in columns.items()}

    def time(self, inputs: Inputs, heads: Sequence[nn.Module]) -> Costs | None:
        keep = real_tokens(self.token_mask, inputs)

        def take_exit(exit_: Exit, tapped: Tensor) -> None:
            """Also the routing that the runtime does there: reading the softmax, and regrouping half of the batch."""
            logits = exit_(tapped, keep).cpu().numpy()
            read_softmax(logits, np.full(len(logits), UNLABELLED))
            tapped[: len(tapped) // 2].clone()

        exits = [partial(take_exit, Exit(*parts)) for parts in zip(self.tapped.layouts, heads, strict=True)]
        return time_stages(self.tapped, self.backbone, inputs, exits)

    def reproduces(self, path: Path) -> bool:
        """Whether this model computes what the one that wrote `path` did. Weights alone do not show that
        its code is unchanged, so the first model leaves a few inputs and its answers to them."""
        taps = sum(self.widths[: len(self.tapped.taps)])
        if not path.exists():
            inputs = {f"input{at}": x for at, x in enumerate(self.tapped.example)}
            write_arrays(path, inputs | {"features": self(tuple(x.clone() for x in self.tapped.example))[POOLED]})
            return True
        stored = read_own_tensors(path)
        now = self(tuple(stored[f"input{at}"].to(self.device) for at in range(len(stored) - 1)))[POOLED].cpu()
        now, then = (features[:, :taps].nan_to_num(0, 0, 0) for features in (now, stored["features"]))
        return bool((now - then).norm() <= SAME_MODEL[self.backbone.dtype] * then.norm())
