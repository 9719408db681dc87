"""The maths, on plain arrays. Nothing here knows about files, tables or torch."""

from layerlens.analysis.calibration import Reliability, ece, reliability
from layerlens.analysis.conformal import conformal_threshold
from layerlens.analysis.costs import Costs
from layerlens.analysis.decisions import count_flips, decide
from layerlens.analysis.softmax import top_label
from layerlens.analysis.temperature import TemperatureFit, fit_temperature

__all__ = [
    "Costs",
    "Reliability",
    "TemperatureFit",
    "conformal_threshold",
    "count_flips",
    "decide",
    "ece",
    "fit_temperature",
    "reliability",
    "top_label",
]
