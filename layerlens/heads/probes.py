"""The kinds of probe, by name."""

from collections.abc import Callable

from layerlens.heads.features import Examples
from layerlens.heads.linear_probe import fit_linear
from layerlens.heads.modules import LinearHead
from layerlens.heads.paper_probe import fit_paper

STRONG = "strong"

# Each fits pooled features: the fitting examples, the selecting ones, the number of classes and a seed.
# `strong` has convolutional heads on the early taps, and linear probes on the others.
PROBES: dict[str, Callable[[Examples, Examples, int, int], LinearHead]] = {
    "linear": fit_linear,
    "paper": fit_paper,
    STRONG: fit_linear,
}
