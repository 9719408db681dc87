"""Printed tables of calibration."""

import numpy as np
import pandas as pd

from layerlens.figures.catalogue import Tables
from layerlens.figures.digits import CHANGE, GAP, SCORE, SHARE
from layerlens.figures.paper_tables.register import ACCURACY, LAYER, SAMPLES, paper_table
from layerlens.figures.typeset import Column, Printed, printed

ECE = {"ece": Column("ECE", GAP, interval=True), "ece_floor": Column("Floor", GAP)}
COVERAGES = (0.5, 0.7, 0.8, 0.9, 0.95, 1.0)


@paper_table("calibration", "Calibrators compared", "calibration")
def calibrators(study: pd.DataFrame, _: Tables) -> Printed:
    """The last layer after each calibrator: its expected calibration error (ECE), the ECE that noise alone gives
    (floor), and its log loss (NLL) with the change that the calibrator makes."""
    return printed(
        study[study["layer"] == study["layer"].max()],
        calibrator=Column("Calibrator"),
        accuracy=Column("Accuracy", SHARE),
        **ECE,
        nll=Column("NLL", SCORE),
        nll_change=Column("Change", SCORE, interval=True),
    )


@paper_table("calibration", "Other measures of calibration", "calibration")
def calibration_measures(study: pd.DataFrame, _: Tables) -> Printed:
    """The last layer's expected calibration error (ECE) in bins, without the bias of a small sample (debiased),
    without bins (smooth) and over every class's probability (class-wise), and its mean squared error (Brier)."""
    last = study[study["layer"] == study["layer"].max()]
    return printed(
        last.assign(ece_classwise=100 * last["ece_classwise"]),
        calibrator=Column("Calibrator"),
        ece=Column("ECE", GAP),
        ece_debiased=Column("Debiased", GAP),
        ece_smooth=Column("Smooth", GAP),
        # It is a mean over the classes, and so shrinks as they grow in number.
        ece_classwise=Column("Class-wise (%)", "#.2g"),
        brier=Column("Brier", SCORE, interval=True),
    )


@paper_table("calibration", "Calibration at each layer", "layers", "ece_floor")
def calibration_error(layers: pd.DataFrame, _: Tables) -> Printed:
    """Each layer's expected calibration error (ECE), which is no evidence of miscalibration below the floor that
    noise alone gives."""
    shares = {"accuracy": Column("Accuracy", SHARE), "confidence": Column("Confidence", SHARE)}
    return printed(layers, **LAYER, **shares, **ECE)


@paper_table("calibration", "Finding the errors", "selective")
def selective(layers: pd.DataFrame, _: Tables) -> Printed:
    """How often a right answer is more confident than a wrong one (AUROC), and the area under the risk-coverage curve
    (AURC), at each layer."""
    areas = {"auroc": Column("AUROC", SHARE, interval=True), "aurc": Column("AURC", SHARE, interval=True)}
    return printed(layers, **LAYER, error=Column("Error", SHARE), **areas)


@paper_table("calibration", "Answering only when confident", "risk_coverage")
def risk_coverage(curves: pd.DataFrame, _: Tables) -> Printed:
    """The last layer's error rate if it answers only the most confident samples, and the confidence that takes."""
    last = curves[curves["layer"] == curves["layer"].max()]
    places = np.unique(np.searchsorted(last["coverage"], np.array(COVERAGES) - 1e-9))
    return printed(
        last.iloc[places],
        coverage=Column("Answered", ".0%"),
        **SAMPLES,
        threshold=Column("Lowest confidence", ".4f"),
        risk=Column("Error", SHARE, interval=True),
    )


@paper_table("calibration", "Corrupted images", "robustness")
def robustness(changes: pd.DataFrame, tables: Tables) -> Printed:
    """The last layer on corrupted images, and the mean layer at which predictions settle, against clean images."""
    rows = changes[changes["layer"] == changes["layer"].max()]
    if "robustness_decisions" in tables:
        keys = ["corruption", "severity"]
        rows = rows.merge(tables["robustness_decisions"].query("k == 2")[[*keys, "decision_layer_change"]], on=keys)
    return printed(
        rows,
        corruption=Column("Corruption"),
        severity=Column("Severity", "d"),
        **ACCURACY,
        accuracy_change=Column("Change in accuracy", CHANGE),
        ece_change=Column("Change in ECE", CHANGE),
        decision_layer_change=Column("Change in layer", "+.1f"),
    )


@paper_table("papers", "Temperatures", "layers", "temperature")
def temperatures(layers: pd.DataFrame, _: Tables) -> Printed:
    """Each layer's temperature (T), fitted on the calibration split, with the expected calibration error (ECE) and
    log loss (NLL) before and after."""
    return printed(
        layers,
        **LAYER,
        temperature=Column("T", "#.3g"),
        ece=Column("ECE raw", GAP),
        ece_scaled=Column("ECE scaled", GAP),
        nll=Column("NLL raw", SCORE),
        nll_scaled=Column("NLL scaled", SCORE),
    )
