"""Whether answers are judged by accuracy, which needs labels, or by agreement with the full model."""

import pandas as pd

from layerlens.planning.goals import ACCURACY, AGREEMENT
from layerlens.trace import Trace


def measure_for(trace: Trace) -> str:
    """For what is chosen on `cal` and measured on `test`."""
    return ACCURACY if all(len(trace.rows(split, labelled=True)) for split in ("cal", "test")) else AGREEMENT


def has_values(frame: pd.DataFrame, column: str) -> bool:
    return column in frame and bool(frame[column].notna().any())


def measure_in(frame: pd.DataFrame) -> str:
    """The column that judges a table's rows: the one that it names, or else accuracy if it has any."""
    if has_values(frame, "measure"):
        return frame["measure"].iloc[0]
    return AGREEMENT if has_values(frame, AGREEMENT) and not has_values(frame, ACCURACY) else ACCURACY
