"""Figures for the question: can the model's confidence be trusted?"""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from layerlens.figures import abstaining, calibration, performance
from layerlens.figures.catalogue import Tables
from layerlens.figures.names import short
from layerlens.figures.sheets.layout import each, sheet, side_by_side, single, wide
from layerlens.figures.style import GREY, percent
from layerlens.tables.measures import has_values


@sheet("calibration", "Is the model's confidence right?", "reliability")
def model_reliability(figure: Figure, bins: pd.DataFrame, tables: Tables) -> None:
    """Accuracy against confidence at the last layer, which is overconfident below the diagonal and underconfident
    above it."""
    ax = calibration.reliability(bins, ax=single(figure, (4.6, 4.5)))
    percent(ax.xaxis, ax.yaxis)
    last = bins.iloc[-1]
    # With the paper's probes, the last layer is a probe that stands beside the model's own classifier.
    is_probe = "baseline" in tables and not np.isclose(tables["baseline"]["ece"].iloc[0], last["ece"], atol=1e-4)
    what = f"{'The last probe' if is_probe else 'The last layer'} ({short(last['name'])})"
    lines = [f"{what}, on {bins.loc[bins['layer'] == last['layer'], 'count'].sum():,} samples"]
    lines.append(f"Calibration error (ECE) {last['ece']:.1%}")
    if pd.notna(last.get("ece_floor")):
        lines[-1] += f", noise floor {last['ece_floor']:.1%}"
    if is_probe:
        lines.append(f"The full model, not drawn: {tables['baseline']['ece'].iloc[0]:.1%}")
    ax.set_title("\n".join(lines), size=9)
    ax.text(0.72, 0.44, "overconfident", color=GREY, style="italic", size=8, ha="center")
    ax.text(0.18, 0.72, "underconfident", color=GREY, style="italic", size=8, ha="center")


@sheet("calibration", "Which fix is best?", "calibration")
def calibrators(figure: Figure, study: pd.DataFrame, _: Tables) -> None:
    """The last layer as it is and after each calibrator, with 95% intervals, where further left is better and an
    error within the noise floor may be chance."""
    metrics = [name for name in ("ece", "nll_change") if has_values(study, name)]
    axes = side_by_side(figure, 2 * study["calibrator"].nunique(), [2.4] * len(metrics))
    for ax, metric in zip(axes, metrics, strict=True):
        calibration.calibrators(study, metric, ax=ax)


@sheet("calibration", "Calibration at each layer", "layers", "ece_floor")
def calibration_error(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """The mean gap between confidence and accuracy at each layer, with its 95% interval, over the noise floor: the
    gap that a calibrated model can show by chance."""
    calibration.calibration_error(layers, ax=single(figure))


@sheet("calibration", "Calibrators at each layer", "calibration")
def calibrators_by_layer(figure: Figure, study: pd.DataFrame, _: Tables) -> None:
    """The mean gap between confidence and accuracy at each layer, as it is and after each calibrator."""
    calibration.calibrators_by_layer(study, ax=wide(figure))


@sheet("calibration", "Does confidence find the errors?", "risk_coverage")
def risk_coverage(figure: Figure, curves: pd.DataFrame, _: Tables) -> None:
    """The error rate if only the most confident samples are answered, with a 95% band for the last layer."""
    abstaining.risk_coverage(curves, ax=single(figure))


@sheet("calibration", "Finding the errors, layer by layer", "selective")
def selective(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """How often a right answer is more confident than a wrong one (AUROC), and the mean error rate as more and more
    samples are answered (AURC), with 95% intervals."""
    each(figure, abstaining.selective, layers, ("auroc", "aurc"), size=(3.7, 3.1))


@sheet("calibration", "Corrupted images", "robustness")
def robustness(figure: Figure, changes: pd.DataFrame, _: Tables) -> None:
    """How accuracy and calibration error change on corrupted images, with nothing refitted."""
    each(figure, performance.robustness, changes, ("accuracy", "ece"), size=(4.2, 3.2))
