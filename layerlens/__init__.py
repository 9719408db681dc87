"""Where a neural network decides, whether its confidence holds there, and how to exit early."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from layerlens.errors import LayerlensError, NotApplicable

if TYPE_CHECKING:
    from layerlens import analysis, export, figures, runtime, tables
    from layerlens.analysis.calibrators import calibrator
    from layerlens.analysis.policies import policy
    from layerlens.planning import NotCertified, Policy, plan
    from layerlens.sets import prediction_sets
    from layerlens.trace import RegressionTrace, Trace, load

__all__ = [
    "LayerlensError",
    "NotApplicable",
    "NotCertified",
    "Policy",
    "RegressionTrace",
    "Trace",
    "analysis",
    "calibrator",
    "export",
    "figures",
    "load",
    "plan",
    "policy",
    "prediction_sets",
    "runtime",
    "tables",
]

_HOMES = {
    "analysis.calibrators": ("calibrator",),
    "analysis.policies": ("policy",),
    "planning": ("NotCertified", "Policy", "plan"),
    "sets": ("prediction_sets",),
    "trace": ("RegressionTrace", "Trace", "load"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts without NumPy, pandas, matplotlib or torch."""
    if name not in __all__:
        raise AttributeError(f"module 'layerlens' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), None)
    return getattr(import_module(f"layerlens.{home}"), name) if home else import_module(f"layerlens.{name}")


def __dir__() -> list[str]:
    return __all__
