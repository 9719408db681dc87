"""Which taps get a convolutional head."""

from math import prod

import numpy as np

from layerlens.heads.modules import Grid
from layerlens.models.tapped import TappedModel

# Deeper than this share of the model, a linear probe reads about as much, and exiting saves little.
DEEPEST = 0.6
MAX_SIDE, MAX_VALUES = 16, 51_000


def choose_grids(tapped: TappedModel) -> dict[int, Grid]:
    """The taps that get a convolutional head, and the size that their maps are averaged down to."""
    depth, grids = np.cumsum(tapped.stage_macs) / max(tapped.plain_macs, 1), {}
    for tap, layout in enumerate(tapped.layouts):
        next_is_free = tap + 1 < len(depth) and depth[tap + 1] == depth[tap] and tapped.layouts[tap + 1].plane
        if layout.plane and depth[tap] <= DEEPEST and not next_is_free:
            grid = (layout.plane[0], layout.plane[1], layout.shape[0])
            while max(grid[:2]) > MAX_SIDE or (prod(grid) > MAX_VALUES and max(grid[:2]) > 1):
                grid = (-(-grid[0] // 2), -(-grid[1] // 2), grid[2])
            if max(grid[:2]) > 1:
                grids[tap] = grid
    return grids
