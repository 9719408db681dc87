"""Turns batches into the rows of features that are cached."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from layerlens.heads.modules import Grid
from layerlens.models.exits import Site
from layerlens.models.signature import Inputs
from layerlens.models.staged import StagedModel
from layerlens.models.tapped import TappedModel

POOLED, GRIDS = "pooled", "grids"
# Deeper than this share of the model, a linear probe reads about as much, and exiting saves little.
DEEPEST = 0.6
MAX_SIDE, MAX_VALUES = 16, 51_000


class Extractor:
    """A `pooled` row holds the features of each site. A `grids` row holds a coarse copy of the map at some of them."""

    def __init__(self, model: StagedModel, sites: Sequence[Site], grids: dict[int, Grid] | None = None) -> None:
        self.model, self.sites, self.grids = model, sites, grids or {}

    def __call__(self, inputs: Inputs, kinds: Sequence[str] = (POOLED,)) -> dict[str, Tensor]:
        keep = self.model.signature.real_tokens(inputs)
        columns: dict[str, dict[int, Tensor]] = {kind: {} for kind in kinds}

        def visit(position: int, tensor: Tensor) -> None:
            layout = self.sites[position].layout
            if GRIDS in kinds and position in self.grids:
                columns[GRIDS][position] = layout.to_grid(tensor, self.grids[position], keep)
            if POOLED in kinds:
                columns[POOLED][position] = layout.pool(tensor, keep)

        self.model.run(inputs, visit, len(self.sites) if POOLED in kinds else max(self.grids) + 1)
        return {kind: torch.cat([found[at] for at in sorted(found)], dim=1) for kind, found in columns.items()}


def choose_grids(tapped: TappedModel) -> dict[int, Grid]:
    """The sites that get a convolutional head, and the size that their maps are averaged down to."""
    layouts = [site.layout for site in tapped.sites[: tapped.probed]]
    depth = np.cumsum(tapped.macs(range(len(layouts)))[0]) / max(tapped.plain_macs, 1)
    grids = {}
    for at, layout in enumerate(layouts):
        next_is_free = at + 1 < len(depth) and depth[at + 1] == depth[at] and layouts[at + 1].plane
        if layout.plane and depth[at] <= DEEPEST and not next_is_free:
            grid = (layout.plane[0], layout.plane[1], layout.shape[0])
            while max(grid[:2]) > MAX_SIDE or (prod(grid) > MAX_VALUES and max(grid[:2]) > 1):
                grid = (-(-grid[0] // 2), -(-grid[1] // 2), grid[2])
            if max(grid[:2]) > 1:
                grids[at] = grid
    return grids
