"""The maths, on plain arrays. Nothing here knows about files, tables or torch."""

from layerlens.analysis.calibration import Reliability, debiased_ece, ece, reliability, smooth_ece
from layerlens.analysis.classwise import classwise_ece
from layerlens.analysis.conformal import conformal_threshold
from layerlens.analysis.costs import Costs
from layerlens.analysis.decisions import count_flips, decide
from layerlens.analysis.isotonic import fit_isotonic
from layerlens.analysis.noise import EceEstimate, estimate_ece
from layerlens.analysis.selective import Ranking
from layerlens.analysis.softmax import top_label
from layerlens.analysis.temperature import TemperatureFit, fit_temperature
from layerlens.analysis.uncertainty import Bootstrap
from layerlens.analysis.vector_scaling import fit_vector_scaling

__all__ = [
    "Bootstrap",
    "Costs",
    "EceEstimate",
    "Ranking",
    "Reliability",
    "TemperatureFit",
    "classwise_ece",
    "conformal_threshold",
    "count_flips",
    "debiased_ece",
    "decide",
    "ece",
    "estimate_ece",
    "fit_isotonic",
    "fit_temperature",
    "fit_vector_scaling",
    "reliability",
    "smooth_ece",
    "top_label",
]
