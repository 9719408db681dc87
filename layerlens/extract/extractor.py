"""Turns batches into the rows of features that are cached."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from layerlens.heads.modules import Grid, Slots
from layerlens.models.exits import Site
from layerlens.models.signature import Inputs
from layerlens.models.staged import StagedModel
from layerlens.models.tapped import TappedModel

POOLED, GRIDS = "pooled", "grids"
# Deeper than this share of the model, exiting saves little. So a large map is only worth caching up to the former.
DEEPEST_LARGE, DEEPEST = 0.6, 0.9
MAX_SIDE, MAX_VALUES, SMALL_VALUES = 16, 51_000, 17_000
MAX_SLOTS = 64


class Extractor:
    """A `pooled` row holds the features of each site. A `grids` row holds a coarse copy of the map at some of them."""

    def __init__(self, model: StagedModel, sites: Sequence[Site], grids: dict[int, Grid | Slots] | None = None) -> None:
        self.model, self.sites, self.grids = model, sites, grids or {}

    def __call__(self, inputs: Inputs, kinds: Sequence[str] = (POOLED,)) -> dict[str, Tensor]:
        keep = self.model.signature.real_tokens(inputs)
        columns: dict[str, dict[int, Tensor]] = {kind: {} for kind in kinds}

        def visit(position: int, tensor: Tensor) -> None:
            layout = self.sites[position].layout
            if GRIDS in kinds and position in self.grids:
                cells = layout.to_grid(tensor, self.grids[position], keep)
                columns[GRIDS][position] = nn.functional.pad(cells, (0, prod(self.grids[position]) - cells.shape[1]))
            if POOLED in kinds:
                columns[POOLED][position] = layout.pool(tensor, keep)

        self.model.run(inputs, visit, len(self.sites) if POOLED in kinds else max(self.grids) + 1)
        return {kind: torch.cat([found[at] for at in sorted(found)], dim=1) for kind, found in columns.items()}


def choose_grids(tapped: TappedModel, tokens: int | None = None) -> dict[int, Grid | Slots]:
    """The sites that get a strong head, and the size that their maps or sequences are averaged down to.

    `tokens` is a length that few sequences pass. By default it is the example's.
    """
    layouts = [site.layout for site in tapped.sites[: tapped.probed]]
    depth = np.cumsum(tapped.macs(range(len(layouts)))[0]) / max(tapped.plain_macs, 1)
    grids: dict[int, Grid | Slots] = {}
    for at, layout in enumerate(layouts):
        next_is_free = at + 1 < len(depth) and depth[at + 1] == depth[at] and len(layouts[at + 1].shape) > 1
        if depth[at] > DEEPEST or next_is_free:
            continue
        channels = layout.shape[0]
        if layout.is_sequence:
            grids[at] = Slots(max(1, min(tokens or layout.shape[1], MAX_SLOTS, MAX_VALUES // channels)), channels)
        elif layout.plane and (depth[at] <= DEEPEST_LARGE or prod(layout.shape) <= SMALL_VALUES):
            grid = (layout.plane[0], layout.plane[1], channels)
            while max(grid[:2]) > MAX_SIDE or (prod(grid) > MAX_VALUES and max(grid[:2]) > 1):
                grid = (-(-grid[0] // 2), -(-grid[1] // 2), channels)
            if max(grid[:2]) > 1:
                grids[at] = grid
    return grids
