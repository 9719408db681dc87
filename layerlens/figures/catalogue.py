"""A register of figures or printed tables, each with its title, its caption and the saved table that it needs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, get_args

import pandas as pd

from layerlens.tables.measures import has_values

Tables = Mapping[str, pd.DataFrame]
Function = TypeVar("Function", bound=Callable[..., Any])

# What an entry helps to answer, in the report's order. `papers` only reproduces one of the papers' figures or tables.
Question = Literal["calibration", "decisions", "exits", "samples", "papers"]
QUESTIONS: tuple[Question, ...] = get_args(Question)

# What a user can do about a missing table, if `analyze` alone does not make it.
REMEDIES = {
    "certified_classes": "a policy from `layerlens plan`",
    **dict.fromkeys(("calibration_by", "decisions_by", "exits_by", "sets_by"), "`layerlens analyze --by COLUMN`"),
    "calibration": "`layerlens analyze --only calibrators`",
    "training": "a network from `layerlens train`",
    "robustness": "`layerlens extract --corrupt`",
    "intervals": "a regression run",
    "compare_layers": "several runs",
    "compare_policies": "several runs",
    "equal_cost": "runs of a small and a large model",
}
# The tables and columns that a run with no labels lacks.
FROM_LABELS = {"reliability", "decision_classes", "examples", "certified_classes", "robustness", "sets"}
FROM_LABELS |= {"anytime", "monotonicity", "trajectories", "accuracy", "ece", "temperature", "sbw"}
FROM_LABELS |= {"calibration", "calibration_by", "ece_floor", "selective", "risk_coverage", "sets_by", "suspects"}
# The tables and columns that say nothing about a run with one layer.
ABOUT_DEPTH = {"decision_summary", "decision_layers", "decision_classes", "decisions_by", "flips", "flip_summary"}
ABOUT_DEPTH |= {"policies", "exits", "exits_by", "targets", "policy_differences", "certified_classes", "agreement"}
ABOUT_DEPTH |= {"anytime", "monotonicity", "trajectories", "examples"}


@dataclass(frozen=True)
class Entry:
    """`title` and `caption` are plain text, and the caption is one sentence."""

    question: Question
    title: str
    caption: str
    table: str
    column: str | None
    make: Callable[..., Any]
    unlabelled: str | None


class Catalogue(dict[str, Entry]):
    """Entries by file name. Those of one question are in the order in which to read them."""

    def entry(
        self, question: Question, title: str, table: str, column: str | None = None, *, unlabelled: str | None = None
    ) -> Callable[[Function], Function]:
        """The function names the file, and its docstring is the caption. It is called once `column` has values.

        With `unlabelled`, it is also called if the table has only agreement, and that is then the caption.
        """

        def register(make: Function) -> Function:
            caption = " ".join((make.__doc__ or "").split())
            self[make.__name__] = Entry(question, title, caption, table, column, make, unlabelled)
            return make

        return register

    def finished(self, name: str, entry: Entry) -> Callable[..., Any]:
        """The entry's `make`, with what all the entries of this catalogue have in common added to it."""
        return entry.make

    def available(
        self, tables: Tables, missing: dict[str, list[str]], has_labels: bool = True, has_depth: bool = True
    ) -> Iterator[tuple[str, Entry, pd.DataFrame]]:
        """The entries that `tables` allow. The others are added to `missing`, under what they lack."""
        for name, entry in self.items():
            frame = tables.get(entry.table)
            is_complete = frame is not None and (not entry.column or has_values(frame, entry.column))
            if not has_depth and {entry.table, entry.column} & ABOUT_DEPTH:
                missing.setdefault("several layers", []).append(name)
            elif frame is not None and (is_complete or (entry.unlabelled and has_values(frame, "agreement"))):
                shown = entry if is_complete else replace(entry, caption=entry.unlabelled or "")
                yield name, replace(shown, make=self.finished(name, shown)), frame
            elif not has_labels and not entry.unlabelled and {entry.table, entry.column} & FROM_LABELS:
                missing.setdefault("labels", []).append(name)
            elif frame is None:
                missing.setdefault(REMEDIES.get(entry.table, f"the table `{entry.table}`"), []).append(name)
            else:
                missing.setdefault(f"values of `{entry.column}` in `{entry.table}`", []).append(name)
