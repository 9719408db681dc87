"""The questions that the summary and the report answer, in their order, and the commands to run next."""

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from layerlens.report.attention import what_needs_a_look
from layerlens.report.calibration import do_intervals_hold, is_it_calibrated
from layerlens.report.decisions import where_it_decides, where_it_fits
from layerlens.report.exits import plan_command, recommended, what_exits_save
from layerlens.report.results import Results
from layerlens.report.verdicts import WORTHWHILE
from layerlens.report.wording import counted
from layerlens.trace import Trace

Questions = dict[str, tuple[str, Callable[[Results], Iterator[str]]]]

# By the `question` that the catalogue of figures gives each of its entries.
QUESTIONS: Questions = {
    "calibration": ("Is my model calibrated?", is_it_calibrated),
    "decisions": ("Where does it decide?", where_it_decides),
    "exits": ("What would exiting early save?", what_exits_save),
    "samples": ("Which classes and samples need a look?", what_needs_a_look),
}
REGRESSION_QUESTIONS: Questions = {
    "calibration": ("Do my model's intervals hold?", do_intervals_hold),
    "decisions": ("Where is its error lowest?", where_it_fits),
}


@dataclass(frozen=True)
class Answer:
    """The first of the `sentences` is the short answer. There are none if the tables for it were not computed."""

    key: str
    question: str
    sentences: list[str]


def answers(results: Results) -> list[Answer]:
    questions = QUESTIONS if isinstance(results.trace, Trace) else REGRESSION_QUESTIONS
    return [
        Answer(key, f"{number}. {question}", list(write(results)))
        for number, (key, (question, write)) in enumerate(questions.items(), 1)
    ]


def how_to_read(results: Results) -> str:
    text = "Results are on the test samples, with 95% intervals in brackets. Layers count from 0."
    if held_back := len(results.trace.rows("cal")):
        text += f" Another {counted(held_back, 'calibration sample')} (`cal`) fit every fix and back every promise."
    if results.trace.provenance.get("probe") not in (None, "own"):
        text += " A layer answers through a probe, a small model fitted to its activations."
    if not results.has_labels and isinstance(results.trace, Trace):
        text += " Agreement is the share of samples that get the full model's prediction."
    return text


def next_steps(results: Results, *, is_drawn: bool = True) -> dict[str, str]:
    """Commands in the order to run them, each with what it does."""
    steps, tables = {}, results.tables
    if "certified" not in tables and (row := recommended(results)) is not None:
        steps[plan_command(results, row)] = "makes the policy above"
    if not is_drawn:
        steps[results.command("figures", *results.on_option)] = "writes report.html"
    if "samples" in tables and not results.on:
        steps[results.command("samples", "-o samples.html")] = "shows the samples to look at"
    is_worth_timing = "certified" in tables and tables["certified"]["planned_cost"].iloc[0] <= 1 - WORTHWHILE
    made = results.trace.provenance
    # No command can load a module that was handed over in Python, and none runs a file of code unless it is named.
    if is_worth_timing and "weights" in made and not made.get("from_module") and not results.is_at_chance:
        code = ["--model", shlex.quote(made["model"])] if re.search(r"\.py:\w+$", made["model"]) else []
        steps[results.command("bench", "DATA", *code)] = "times the policy on a folder or table of your data"
    return steps
