"""From tables to plots. Each plot takes a DataFrame and `ax=`, returns the Axes, and computes no statistic."""

from layerlens.figures.anytime_prediction import anytime, bands, monotonicity, sets, trajectories
from layerlens.figures.calibration import accuracy, agreement, reliability, robustness, scaling, training
from layerlens.figures.exit_policies import (
    exit_shares,
    exits_by_class,
    frontier,
    model_comparison,
    target_accuracy,
    targets,
)
from layerlens.figures.samples import oracle_map, sample_confidence, sample_timeline
from layerlens.figures.timeline import (
    cumulative_decisions,
    decision_distribution,
    decisions_by_class,
    flip_histogram,
    stable_but_wrong,
)
from layerlens.figures.writing import regenerate

__all__ = [
    "accuracy",
    "agreement",
    "anytime",
    "bands",
    "cumulative_decisions",
    "decision_distribution",
    "decisions_by_class",
    "exit_shares",
    "exits_by_class",
    "flip_histogram",
    "frontier",
    "model_comparison",
    "monotonicity",
    "oracle_map",
    "regenerate",
    "reliability",
    "robustness",
    "sample_confidence",
    "sample_timeline",
    "scaling",
    "sets",
    "stable_but_wrong",
    "target_accuracy",
    "targets",
    "training",
    "trajectories",
]
