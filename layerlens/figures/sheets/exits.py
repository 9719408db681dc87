"""Figures for the question: what would exiting early save?"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from layerlens.figures import exit_policies, tradeoff
from layerlens.figures.catalogue import Tables
from layerlens.figures.sheets.layout import each, sheet, side_by_side, single, wide


def marked_points(tables: Tables) -> dict[str, Any]:
    """For a frontier: the full model's accuracy, and the run's own policy or else those that `analyze` planned."""
    planned = tables["targets"].query("policy == 'certified'") if "targets" in tables else None
    own = tables["baseline"]["accuracy"].iloc[0] if "baseline" in tables else None
    return {"certified": tables.get("certified", planned), "full_model": own}


@sheet(
    "exits",
    "What exiting early saves",
    "policies",
    "accuracy",
    unlabelled="Agreement with the full model against compute, where up and to the left is better.",
)
def frontier(figure: Figure, policies: pd.DataFrame, tables: Tables) -> None:
    """Accuracy against compute, where up and to the left is better, and cutting the model short is the line to beat."""
    tradeoff.frontier(policies, **marked_points(tables), ax=single(figure, (6.0, 3.9)))


@sheet("exits", "Do policies meet their target?", "targets")
def target_against_achieved(figure: Figure, targets: pd.DataFrame, _: Tables) -> None:
    """How far each policy lands from its target on the test split, and at what cost: only the certified one has a
    promise, which a test split of this size can still miss by chance."""
    each(figure, exit_policies.targets, targets, ("surplus", "cost"), size=(3.6, 3.1))


@sheet("exits", "Do the policies really differ?", "policy_differences")
def policy_differences(figure: Figure, pairs: pd.DataFrame, _: Tables) -> None:
    """Each policy against one other, all at their cheapest setting that kept up with the last layer on the calibration
    split, where a 95% interval that crosses zero shows no difference."""
    left, right = side_by_side(figure, 1.3 * pairs["policy"].nunique(), (2.6, 2.6))
    exit_policies.policy_differences(pairs, ax=left)
    exit_policies.policy_differences(pairs, "cost", ax=right).set_title("")


@sheet("exits", "Models compared, by compute", "compare_policies", "macs")
def error_against_macs(figure: Figure, policies: pd.DataFrame, _: Tables) -> None:
    """Each model's error against its multiply-adds (MACs), with a band of one standard deviation over seeds."""
    exit_policies.model_comparison(policies, "macs", ax=wide(figure))
