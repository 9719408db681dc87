"""Figures for the question: which classes and samples need a look?"""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from layerlens.figures import exit_policies, samples, timeline
from layerlens.figures.catalogue import Tables
from layerlens.figures.sheets.layout import panels, shared_legend, sheet, side_by_side
from layerlens.figures.style import MAX_CLASSES


@sheet("samples", "What exiting costs each class", "certified_classes")
def exits_by_class(figure: Figure, classes: pd.DataFrame, _: Tables) -> None:
    """Each class's change in accuracy under the certified policy, worst first, beside the exits that it takes."""
    left, right = side_by_side(figure, min(classes["label"].nunique(), MAX_CLASSES) + 2, (2.7, 3.0))
    exit_policies.exits_by_class(classes, ax=right).set_title("")
    exit_policies.change_by_class(classes, ax=left)


@sheet("samples", "Where each class settles", "decision_classes", "settled_layer")
def decisions_by_class(figure: Figure, classes: pd.DataFrame, _: Tables) -> None:
    """The mean layer at which each class's predictions settle, and the share that never do, with 95% intervals and
    the latest class first."""
    left, right = side_by_side(figure, min(classes["label"].nunique(), MAX_CLASSES), (3.0, 1.5))
    timeline.decisions_by_class(classes, ax=left)
    timeline.decisions_by_class(classes, metric="never_stable", ax=right).set_title("")


@sheet("samples", "Which labels may be wrong?", "suspects")
def suspects(figure: Figure, ranked: pd.DataFrame, _: Tables) -> None:
    """How far the most suspect labels stand out from the rest, and the classes that the deeper layers suggest for
    them most often."""
    left, right = panels(figure, 2, size=(3.7, 3.0))
    samples.suspects(ranked, ax=left)
    samples.suspect_pairs(ranked, ax=right)


@sheet("samples", "Samples, layer by layer", "examples", "final_class")
def examples(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """The confidence at each layer of samples that settle early on a wrong class, then of some that settle late on
    the right one."""
    picked = [own for kind in ("early-wrong", "late-right") if len(own := rows[rows["kind"] == kind])]
    if not picked:
        figure.text(0.5, 0.5, "No prediction stands for three layers.", ha="center")
        return
    columns = max(own["sample_id"].nunique() for own in picked)
    grid = np.reshape(np.array(panels(figure, len(picked) * columns, columns, (2.5, 2.0), sharey=True)), (-1, columns))
    for of_kind, axes in zip(picked, grid, strict=True):
        for number, (_id, own) in enumerate(of_kind.groupby("sample_id", sort=False)):
            samples.sample_timeline(rows, own["kind"].iloc[0], number, ax=axes[number])
            samples.add_thumbnail(own, axes[number])
        for ax in axes[1:]:
            ax.set_ylabel("")
        for unused in axes[number + 1 :]:
            unused.remove()
    figure.set_figwidth(max(figure.get_figwidth(), 4))
    shared_legend(figure)
