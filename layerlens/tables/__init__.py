"""From a trace to tidy DataFrames, on its `test` split. Each table is the function of its name.

A function hides the module of the same name, so import from that as in `from layerlens.tables.calibration import X`.
"""

from layerlens.tables.anytime_prediction import anytime, anytime_samples, monotonicity, trajectories
from layerlens.tables.calibration import baseline, layers, reliability, training
from layerlens.tables.calibration_breakdown import calibration_by
from layerlens.tables.calibrators import calibration
from layerlens.tables.certificate import certified, certified_classes, certified_exits
from layerlens.tables.comparison import compare_layers, compare_policies, equal_cost
from layerlens.tables.corruption import robustness, robustness_decisions, robustness_policies
from layerlens.tables.coverage import intervals, sets, sets_by
from layerlens.tables.exit_outcomes import exits, exits_by, policy_differences
from layerlens.tables.exit_policies import operating_points, policies
from layerlens.tables.samples import examples, ranking, samples
from layerlens.tables.saving import analyze, compare
from layerlens.tables.selective import risk_coverage, selective
from layerlens.tables.suspects import suspects
from layerlens.tables.target_sweep import targets
from layerlens.tables.timeline import (
    decision_classes,
    decision_layers,
    decision_summary,
    decisions,
    decisions_by,
    flip_summary,
    flips,
)

__all__ = [
    "analyze",
    "anytime",
    "anytime_samples",
    "baseline",
    "calibration",
    "calibration_by",
    "certified",
    "certified_classes",
    "certified_exits",
    "compare",
    "compare_layers",
    "compare_policies",
    "decision_classes",
    "decision_layers",
    "decision_summary",
    "decisions",
    "decisions_by",
    "equal_cost",
    "examples",
    "exits",
    "exits_by",
    "flip_summary",
    "flips",
    "intervals",
    "layers",
    "monotonicity",
    "operating_points",
    "policies",
    "policy_differences",
    "ranking",
    "reliability",
    "risk_coverage",
    "robustness",
    "robustness_decisions",
    "robustness_policies",
    "samples",
    "selective",
    "sets",
    "sets_by",
    "suspects",
    "targets",
    "training",
    "trajectories",
]
