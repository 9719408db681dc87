"""Calibration for each class, or each value of a column."""

from collections.abc import Iterable

import pandas as pd

from layerlens.analysis.calibration import Binning
from layerlens.tables.calibrators import calibration
from layerlens.tables.registry import is_small, table
from layerlens.trace import Trace


@table("calibration")
def calibration_by(
    trace: Trace,
    by: str,
    *,
    calibrator: str | Iterable[str] | None = None,
    bins: int = 15,
    binning: Binning = "width",
    seed: int = 0,
) -> pd.DataFrame:
    """`calibration(trace, by)`, as `analyze` saves it. On a large trace the default calibrator is `temperature` alone.

    Parameters
    ----------
    trace, by, calibrator, bins, binning, seed
        As for `calibration`.
    """
    chosen = "temperature" if calibrator is None and not is_small(trace) else calibrator
    return calibration(trace, by, calibrator=chosen, bins=bins, binning=binning, seed=seed)
