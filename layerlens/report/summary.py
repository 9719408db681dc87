"""What `analyze` prints. Every measured number is read from its tables."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from layerlens.planning.chance import chance_warning
from layerlens.report.answers import answers, how_to_read, next_steps
from layerlens.report.comparison import comparison_findings
from layerlens.report.decisions import WINDOW
from layerlens.report.left_out import left_out_sentences
from layerlens.report.papers import paper_findings
from layerlens.report.results import Results, Tables
from layerlens.report.text import grid, wrapped
from layerlens.report.wording import counted
from layerlens.tables.measures import has_values
from layerlens.tables.saving import Analysis
from layerlens.trace import BaseTrace, Trace

__all__ = ["chance_warning", "headline", "summarise", "summarise_briefly", "summarise_comparison"]

MAX_ROWS = 12
INDENT = "   "


def headline(trace: BaseTrace) -> str:
    facts = [trace.provenance["model"]] if "model" in trace.provenance else []
    if (probe := trace.provenance.get("probe")) not in (None, "own"):
        facts.append(f"{probe} probes")
    facts.append(counted(len(trace.layers), "layer"))
    if isinstance(trace, Trace):
        facts.append(counted(len(trace.classes), "class", "classes"))
    tested = len(trace.rows("test"))
    unlabelled = tested - len(trace.rows("test", labelled=True))
    facts.append(counted(tested, "test sample") + (f" ({unlabelled:,} unlabelled)" if unlabelled else ""))
    return ", ".join(facts)


def summarise(trace: BaseTrace, analysis: Analysis, on: str | None = None) -> str:
    """The answers about one run, what to run next, and the papers' findings. `on` names the analysed transform."""
    results = Results(trace, analysis.tables, str(trace.path), on)
    parts = [wrapped(f"WARNING: {warning}")] if (warning := chance_warning(trace)) else []
    parts.append(f"{trace.path}: {headline(trace)}\n{wrapped(how_to_read(results))}")
    for answer in answers(results):
        rows = _layer_grid(analysis.tables) if answer.key == "decisions" else []
        texts = ["\n".join(_paragraphs(answer.sentences))] if answer.sentences else []
        if texts or rows:
            parts.append(f"{answer.question}\n" + "\n\n".join(texts + rows))
    parts.append(f"Next\n{_commands(next_steps(results, is_drawn=False))}")
    if papers := paper_findings(results):
        parts.append(f"The papers' methods\n{_headed(papers)}")
    return "\n\n".join([*parts, _closing(analysis)])


def summarise_briefly(trace: BaseTrace, analysis: Analysis) -> str:
    """One run among several: the short answers, and the promise that goes with a saving."""
    found = answers(Results(trace, analysis.tables, str(trace.path)))
    short = [" ".join(answer.sentences[: 2 if answer.key == "exits" else 1]) for answer in found]
    lines = [
        wrapped(f"{answer.question} {text}", INDENT, hanging=True)
        for answer, text in zip(found, short, strict=True)
        if text
    ]
    return "\n".join([f"{trace.path}: {headline(trace)}", *lines, ""])


def summarise_comparison(analysis: Analysis, runs: str) -> str:
    """The comparison of several `runs`, which are named as on a command line."""
    steps = {
        "layerlens analyze RUN": "gives one run's answers in full",
        f"layerlens figures {runs}": "draws each run's report, and the comparison",
    }
    parts = [f"The runs compared\n{_headed(comparison_findings(analysis.tables))}", f"Next\n{_commands(steps)}"]
    return "\n\n".join([*parts, _closing(analysis)])


def _paragraphs(sentences: list[str]) -> list[str]:
    short, *details = sentences
    return [wrapped(text, INDENT) for text in (short, " ".join(details)) if text]


def _headed(texts: Mapping[str, str]) -> str:
    return "\n".join(wrapped(f"{heading}: {text}", INDENT, hanging=True) for heading, text in texts.items())


def _commands(steps: Mapping[str, str]) -> str:
    """Each purpose is a shell comment, so that a whole line can be copied."""
    return "\n".join(f"{INDENT}{command}  # {purpose}" for command, purpose in steps.items())


def _closing(analysis: Analysis) -> str:
    lines = [wrapped(sentence, INDENT, hanging=True) for sentence in left_out_sentences(analysis.left_out)]
    return "\n".join([*(["Left out", *lines, ""] if lines else []), f"Tables: {analysis.folder}"])


def _layer_grid(tables: Tables) -> list[str]:
    """An even spread of the layers, if there are several."""
    frames = [tables["layers"]] if "layers" in tables else []
    if "decision_layers" in tables and len(settled := tables["decision_layers"].query(f"k == {WINDOW}")) > WINDOW:
        frames.append(settled[["layer", "name", "settled_cumulative"]].reset_index(drop=True))
    if not frames or len(frames[0]) == 1:
        return []
    frame = pd.concat(frames, axis=1).loc[:, lambda joined: ~joined.columns.duplicated()]
    frame = frame.iloc[np.unique(np.linspace(0, len(frame) - 1, MAX_ROWS).round().astype(int))]
    measure = "accuracy" if has_values(frame, "accuracy") else "agreement"
    shares = {"cost": "cost so far", measure: measure, "confidence": "confidence"}
    shares |= {"settled_cumulative": "settled so far"}
    formats = {"layer": ("layer", "d"), "name": ("name", "s")} | {key: (text, ".1%") for key, text in shares.items()}
    lines = grid(frame, formats | {"rmse": ("RMSE", ".3g")}).splitlines()
    return ["\n".join(INDENT + line for line in lines)]
