"""From tables to plots. Each plot takes a DataFrame and `ax=`, returns the Axes, and computes no statistic."""

from layerlens.figures.abstaining import risk_coverage, selective
from layerlens.figures.anytime_prediction import anytime, bands, monotonicity, sets, trajectories
from layerlens.figures.breakdowns import calibration_by, decisions_by, exits_by, sets_by
from layerlens.figures.calibration import calibration_error, calibrators, calibrators_by_layer, reliability, scaling
from layerlens.figures.exit_policies import (
    change_by_class,
    exit_shares,
    exits_by_class,
    model_comparison,
    policy_differences,
    target_accuracy,
    targets,
)
from layerlens.figures.performance import accuracy, agreement, robustness, training
from layerlens.figures.samples import oracle_map, sample_confidence, sample_timeline, suspect_pairs, suspects
from layerlens.figures.timeline import (
    cumulative_decisions,
    decision_distribution,
    decisions_by_class,
    flip_histogram,
    settling,
    stable_but_wrong,
)
from layerlens.figures.tradeoff import frontier
from layerlens.figures.writing import regenerate

__all__ = [
    "accuracy",
    "agreement",
    "anytime",
    "bands",
    "calibration_by",
    "calibration_error",
    "calibrators",
    "calibrators_by_layer",
    "change_by_class",
    "cumulative_decisions",
    "decision_distribution",
    "decisions_by",
    "decisions_by_class",
    "exit_shares",
    "exits_by",
    "exits_by_class",
    "flip_histogram",
    "frontier",
    "model_comparison",
    "monotonicity",
    "oracle_map",
    "policy_differences",
    "regenerate",
    "reliability",
    "risk_coverage",
    "robustness",
    "sample_confidence",
    "sample_timeline",
    "scaling",
    "selective",
    "sets",
    "sets_by",
    "settling",
    "stable_but_wrong",
    "suspect_pairs",
    "suspects",
    "target_accuracy",
    "targets",
    "training",
    "trajectories",
]
