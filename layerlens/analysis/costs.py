"""What it costs to leave at each exit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Costs:
    """Costs of one sample, in one unit.

    `stages[e]` is the backbone between exit e - 1 and exit e, and `heads[e]` is exit e's own head.
    `plain` is the model run to its end with no early heads.
    """

    stages: tuple[float, ...]
    heads: tuple[float, ...]
    plain: float
    unit: str

    def at_exits(self, evaluated: Sequence[int] | None = None) -> np.ndarray:
        """The cost of leaving at each exit, after running the `evaluated` heads (default: all) up to it.

        >>> Costs((10, 10), (1, 1), 21, "MACs").at_exits().tolist()
        [11.0, 22.0]
        """
        heads = np.array(self.heads, float)
        if evaluated is not None:
            heads *= np.isin(np.arange(len(heads)), evaluated)
        return np.cumsum(heads + self.stages)

    def cuts(self) -> np.ndarray:
        """The cost of the model cut short at each layer, as a fraction of the full model's."""
        return (np.cumsum(self.stages) + self.heads) / self.plain

    def cut_at(self, layer: int) -> float:
        """The cost of the model cut short at `layer`, as a fraction of the full model's."""
        return float(self.at_exits([layer])[layer] / self.plain)
