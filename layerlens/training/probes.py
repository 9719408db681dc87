"""The kinds of probe, by name."""

from collections.abc import Callable

from layerlens.networks.heads import LinearHead
from layerlens.training.features import Examples
from layerlens.training.linear_probe import fit_linear
from layerlens.training.paper_probe import fit_paper

# Each takes the fitting examples, the selecting ones, the number of classes and a seed.
PROBES: dict[str, Callable[[Examples, Examples, int, int], LinearHead]] = {
    "linear": fit_linear,
    "paper": fit_paper,
}
