"""Where a neural network decides, whether its confidence holds there, and how to exit early."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from layerlens.errors import LayerlensError, NotApplicable

if TYPE_CHECKING:
    from layerlens import analysis, figures, tables
    from layerlens.sets import prediction_sets
    from layerlens.trace import RegressionTrace, Trace, load

__all__ = [
    "LayerlensError",
    "NotApplicable",
    "RegressionTrace",
    "Trace",
    "analysis",
    "figures",
    "load",
    "prediction_sets",
    "tables",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts without NumPy, pandas or matplotlib."""
    if name in ("analysis", "figures", "tables"):
        return import_module(f"layerlens.{name}")
    if name in __all__:
        return getattr(import_module("layerlens.sets" if name == "prediction_sets" else "layerlens.trace"), name)
    raise AttributeError(f"module 'layerlens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
