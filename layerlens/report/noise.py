"""Among a hundred equal classes, a few always stand out. These keep the words from calling that a finding."""

from statistics import NormalDist

import pandas as pd

# What a 95% interval leaves out on each side.
TAIL = 0.025


def joint_z(count: int) -> float:
    """How many standard errors wide `count` intervals must be for all to hold at once (Bonferroni)."""
    return NormalDist().inv_cdf(1 - TAIL / count)


def widened(rows: pd.DataFrame, column: str, end: str) -> pd.Series:
    """The `low` or `high` end of each row's interval, moved out so that all the rows' intervals hold at once."""
    return rows[column] + joint_z(len(rows)) / joint_z(1) * (rows[f"{column}_{end}"] - rows[column])
