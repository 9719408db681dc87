"""Printed tables of what `analyze --by` divides by class or by a column."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from layerlens.figures import breakdowns
from layerlens.figures.catalogue import Tables
from layerlens.figures.digits import CHANGE, SHARE
from layerlens.figures.paper_tables.calibration import ECE
from layerlens.figures.paper_tables.register import AGREEMENT, SAMPLES, paper_table
from layerlens.figures.style import MAX_CLASSES, rows_of_layer, with_own
from layerlens.figures.typeset import Column, Printed, printed
from layerlens.tables.measures import has_values


def _divided(frame: pd.DataFrame, badness: Callable[[pd.DataFrame], pd.Series], **columns: Column) -> Printed:
    """The values that the figure of the same table shows, each with its rows together."""
    parts, notes = [], []
    for by, rows in frame.groupby("by", sort=False):
        shown = breakdowns.worst_values(rows, badness(rows))
        parts += [of_value for _, of_value in shown.groupby("value", sort=False)]
        if (total := rows["value"].nunique()) > MAX_CLASSES:
            notes.append(f"Of the {total:,} values of {by}, these are the {MAX_CLASSES} worst.")
    rows = pd.concat(parts)
    keys = {"by": Column("By"), "value": Column("Value")} if len(set(rows["by"])) > 1 else {"value": Column(str(by))}
    return replace(printed(rows, **keys, **SAMPLES, **columns), note=" ".join(notes))


@paper_table("calibration", "Calibration, for whom?", "calibration_by")
def calibration_by(study: pd.DataFrame, _: Tables) -> Printed:
    """The last layer's expected calibration error (ECE) in each part of the data, beside the floor that noise alone
    gives."""
    rows = with_own(rows_of_layer(study, -1), "calibrator", ["none"])
    calibrator = {"calibrator": Column("Calibrator")} if rows["calibrator"].nunique() > 1 else {}
    shares = {"accuracy": Column("Accuracy", SHARE), "confidence": Column("Confidence", SHARE)}
    return _divided(rows, breakdowns.miscalibration, **calibrator, **shares, **ECE)


@paper_table("calibration", "Prediction sets, for whom?", "sets_by", "coverage")
def sets_by(methods: pd.DataFrame, _: Tables) -> Printed:
    """How often the last layer's set of answers holds the true one (coverage) in each part of the data."""
    return _divided(
        breakdowns.main_sets(rows_of_layer(methods, -1)),
        breakdowns.shortfall,
        method=Column("Method"),
        level=Column("Asked", ".1%"),
        coverage=Column("Coverage", SHARE, interval=True),
        size=Column("Size", "#.3g"),
    )


@paper_table("decisions", "Where each part of the data settles", "decisions_by")
def decisions_by(summary: pd.DataFrame, _: Tables) -> Printed:
    """The mean layer, counted from 0, of the predictions that settle in each part of the data, and the share that
    never do."""
    return _divided(
        summary[summary["k"] == 2],
        breakdowns.lateness,
        settled_layer=Column("Mean layer", ".1f", interval=True),
        never_stable=Column("Never", SHARE, interval=True),
    )


@paper_table("exits", "Who pays for exiting early?", "exits_by")
def exits_by(served: pd.DataFrame, _: Tables) -> Printed:
    """What each part of the data loses against the full model, and its cost as a share of that model's."""
    accuracy = {"accuracy": Column("Accuracy", SHARE), "change": Column("Change", CHANGE, interval=True)}
    return _divided(
        breakdowns.main_policies(served),
        breakdowns.loss,
        policy=Column("Policy"),
        **accuracy if has_values(served, "change") else AGREEMENT,
        cost=Column("Cost", SHARE),
    )
