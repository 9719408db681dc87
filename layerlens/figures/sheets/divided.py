"""Figures of the tables that `analyze --by` divides by class or by a column."""

from collections.abc import Callable, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from layerlens.figures import breakdowns
from layerlens.figures.catalogue import Tables
from layerlens.figures.sheets.layout import shared_legend, sheet
from layerlens.figures.style import MAX_CLASSES, with_own


def _for_each_column(
    figure: Figure, draw: Callable[..., Axes], frame: pd.DataFrame, metrics: Sequence[str | None], series: int = 1
) -> None:
    """A panel for each metric, in a line for each column that the table is divided by. A row has `series` dots."""
    values = frame.groupby("by", sort=False)["value"].nunique().clip(upper=MAX_CLASSES)
    heights = values * (0.13 + 0.07 * series) + 0.1
    figure.set_size_inches(7, (heights + 0.85).sum())
    grid = figure.subplots(len(values), len(metrics), squeeze=False, sharey="row", height_ratios=heights)
    for by, axes in zip(values.index, grid, strict=True):
        for ax, metric in zip(axes, metrics, strict=True):
            draw(frame, metric, by=by, ax=ax)
        for ax in axes[1:]:
            ax.set_title("")
    shared_legend(figure)


@sheet("calibration", "Calibration, for whom?", "calibration_by")
def calibration_by(figure: Figure, study: pd.DataFrame, _: Tables) -> None:
    """The last layer's accuracy, confidence and calibration error in each part of the data, with 95% intervals."""
    series = with_own(study, "calibrator", ["none"])["calibrator"].nunique()
    _for_each_column(figure, breakdowns.calibration_by, study, ("accuracy", "ece"), series)


@sheet("calibration", "Prediction sets, for whom?", "sets_by", "coverage")
def sets_by(figure: Figure, methods: pd.DataFrame, _: Tables) -> None:
    """How often the last layer's set of answers holds the true one in each part of the data, and how large it is,
    with 95% intervals."""
    series = breakdowns.main_sets(methods)["method"].nunique()
    _for_each_column(figure, breakdowns.sets_by, methods, ("coverage", "size"), series)


@sheet("decisions", "Where each part of the data settles", "decisions_by")
def decisions_by(figure: Figure, summary: pd.DataFrame, _: Tables) -> None:
    """The mean layer at which predictions settle in each part of the data, and the share that never do, with 95%
    intervals."""
    _for_each_column(figure, breakdowns.decisions_by, summary, ("settled_layer", "never_stable"))


@sheet("exits", "Who pays for exiting early?", "exits_by")
def exits_by(figure: Figure, served: pd.DataFrame, _: Tables) -> None:
    """What each part of the data loses against the full model, and the compute that it takes, with 95% intervals."""
    series = breakdowns.main_policies(served)["policy"].nunique()
    _for_each_column(figure, breakdowns.exits_by, served, (None, "cost"), series)
