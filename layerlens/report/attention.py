"""Which classes, groups of samples and single samples need a look?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from layerlens.report.decisions import WINDOW
from layerlens.report.noise import widened
from layerlens.report.results import Results, Tables
from layerlens.report.verdicts import CLASSES_NAMED, class_losses
from layerlens.report.wording import capitalised, in_words, percent, share
from layerlens.tables.measures import has_values, measure_in
from layerlens.tables.suspects import worst_first
from layerlens.trace.folder.latency import CERTIFIED


def _weakest_classes(tables: Tables, subject: str) -> Iterator[str]:
    if "accuracy_high" not in tables.get("decision_classes", ()):
        return
    classes = tables["decision_classes"].query(f"k == {WINDOW}").sort_values("accuracy", kind="stable")
    overall = np.average(classes["accuracy"], weights=classes["samples"])
    weak = classes[widened(classes, "accuracy", "high") < overall]
    if overall == 1:
        yield f"{capitalised(subject)} is right on every labelled test sample."
    elif len(weak):
        yield f"{len(weak):,} of {len(classes):,} classes {'is' if len(weak) == 1 else 'are'} clearly below average."
        yield f"Of those, the accuracy of {subject} is lowest in {_with_accuracies(weak.head(CLASSES_NAMED))}."
    else:
        yield "No class is clearly below average."
        yield f"The accuracy of {subject} is lowest in {_with_accuracies(classes.head(1))}."


def _with_accuracies(classes: pd.DataFrame) -> str:
    return in_words(f"'{row['class']}' at {share(row, 'accuracy')}" for _, row in classes.iterrows())


def _extremes(rows: pd.DataFrame, column: str) -> str:
    """The lowest and highest of the values of a `_by` table."""
    low, high = rows.loc[rows[column].idxmin()], rows.loc[rows[column].idxmax()]
    if low[column] == high[column]:
        return f"is {percent(low[column])} throughout"
    text = f"runs from {share(low, column)} for '{low['value']}' to {share(high, column)} for '{high['value']}'"
    differ = widened(rows, column, "high").min() < widened(rows, column, "low").max()
    return text if differ else f"{text}, which may be noise"


def _calibration_by(rows: pd.DataFrame) -> Iterator[str]:
    rows = rows[(rows["calibrator"] == "none") & (rows["layer"] == rows["layer"].max())]
    yield f"accuracy {_extremes(rows, 'accuracy')}"
    # Among many values, some pass their floor by chance. Hardly any do so with their whole interval.
    if (margin := rows["ece_low"] - rows["ece_floor"]).max() > 0:
        worst = rows.loc[margin.idxmax()]
        yield (
            f"miscalibration is clearest for '{worst['value']}', with an ECE of {share(worst, 'ece')} "
            f"where noise gives up to {percent(worst['ece_floor'])}"
        )


def _decisions_by(rows: pd.DataFrame) -> Iterator[str]:
    if (rows := rows.query(f"k == {WINDOW}"))["settled_count"].any():
        yield f"the share that never settles {_extremes(rows, 'never_stable')}"


def _exits_by(rows: pd.DataFrame) -> Iterator[str]:
    if len(rows := rows[rows["policy"] == CERTIFIED]) and has_values(rows, measure := measure_in(rows)):
        yield f"with the certified policy, {measure} {_extremes(rows, measure)}"


def _breakdowns(tables: Tables) -> Iterator[str]:
    clauses: dict[str, list[str]] = {}
    for name, write in {
        "calibration_by": _calibration_by,
        "decisions_by": _decisions_by,
        "exits_by": _exits_by,
    }.items():
        for column, rows in tables[name].groupby("by", sort=False) if name in tables else ():
            clauses.setdefault(column, []).extend(write(rows))
    yield from (f"By {column}, {'; '.join(found)}." for column, found in clauses.items() if found)


def _single_samples(tables: Tables) -> Iterator[str]:
    if (samples := tables.get("samples")) is None or samples.empty:
        return
    if not has_values(samples, "label"):
        row = worst_first(samples, "unsure").iloc[0]
        yield f"It is least sure of sample {row['sample_id']}: '{row['prediction']}' at {percent(row['confidence'])}."
    elif (row := worst_first(samples, "suspect").iloc[0])["label"] != row["suggested"]:
        yield (
            f"The label to check first is that of sample {row['sample_id']}: '{row['label']}', where the model "
            f"suggests '{row['suggested']}'."
        )


def what_needs_a_look(results: Results) -> Iterator[str]:
    tables = results.tables
    if results.is_at_chance:
        yield "All of them: compare a few samples' labels with their predictions, to find the cause of the warning."
        return
    if not results.has_labels and "decisions" in tables:
        yield "Without labels, only the model's own doubts can point to samples."
    yield from _weakest_classes(tables, results.last_layer)
    yield from class_losses(tables)
    yield from _single_samples(tables)
    yield from _breakdowns(tables)
