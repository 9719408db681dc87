"""report.html: one file that needs no network. It is handed finished pictures and printed tables."""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from layerlens.report.answers import Answer, answers, how_to_read, next_steps
from layerlens.report.comparison import chance_warnings, comparison_findings
from layerlens.report.papers import paper_findings
from layerlens.report.privacy import shows_samples
from layerlens.report.results import Results, Tables
from layerlens.report.sample_list import SampleList, sample_list
from layerlens.report.slider import Slider, slider_for
from layerlens.report.wording import counted
from layerlens.trace import BaseTrace, Trace

TEMPLATES = Path(__file__).with_name("templates")
PROVENANCE = (
    *("model", "weights", "probe", "heads", "data", "imported_from", "train_samples", "preprocessing", "training"),
    *("precision", "device", "seed", "layerlens"),
)
UNFOLDED = 2
# The sections. Where one answers a question, that is its heading.
HEADINGS = {
    "calibration": "Calibration",
    "decisions": "Layer by layer",
    "exits": "Exiting early",
    "samples": "Classes and samples",
    "papers": "The papers' methods",
}


@dataclass(frozen=True)
class Exhibit:
    """A figure or printed table. `name` is its file's, and `question` the key of the section that it goes in."""

    name: str
    question: str
    title: str
    caption: str


@dataclass(frozen=True)
class Picture(Exhibit):
    png: bytes
    inches: float


@dataclass(frozen=True)
class PrintedTable(Exhibit):
    """A printed table. `misses` are the (row, column) of the cells that miss their target."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[bool]
    misses: frozenset[tuple[int, int]]


@dataclass(frozen=True)
class Report:
    """What a report is made of. It compares runs if there are several `traces`.

    `analysed` is the day that the `tables` were saved, and `on` the transform that they are of, if any.
    """

    name: str
    traces: Sequence[BaseTrace]
    tables: Tables
    analysed: date
    on: str | None = None
    pictures: Sequence[Picture] = ()
    printed: Sequence[PrintedTable] = ()


@dataclass(frozen=True)
class _Section:
    """The first `unfolded` exhibits are shown, and the others open on a click."""

    key: str
    heading: str
    pictures: list[Picture]
    printed: list[PrintedTable]
    unfolded: int


@dataclass(frozen=True)
class _Words:
    how_to_read: str
    answers: Sequence[Answer] = ()
    compared: Mapping[str, str] | None = None
    steps: Mapping[str, str] | None = None
    slider: Slider | None = None
    samples: SampleList | None = None
    papers: Mapping[str, str] | None = None


def render_report(report: Report) -> str:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    environment.filters |= {"prose": _prose, "base64": lambda content: b64encode(content).decode()}
    words = _words(report)
    return environment.get_template("report.html.jinja").render(
        report=report,
        has_samples=any(shows_samples(*item) for item in report.tables.items()),
        facts=_facts(report),
        warnings=chance_warnings(report.traces),
        sections=list(_sections(report, words)),
        provenance=list(map(_provenance, report.traces)),
        **vars(words),
    )


def _words(report: Report) -> _Words:
    if len(report.traces) > 1:
        how = "Results are on the test samples. Each run also has a report of its own."
        return _Words(how, compared=comparison_findings(report.tables))
    results = Results(report.traces[0], report.tables, "RUN", report.on)
    return _Words(
        how_to_read(results),
        answers(results),
        steps=next_steps(results),
        slider=slider_for(results),
        samples=sample_list(results),
        papers=paper_findings(results),
    )


def _sections(report: Report, words: _Words) -> Iterator[_Section]:
    """Those that have something to show."""
    headings = HEADINGS | {answer.key: answer.question for answer in words.answers}
    extras = {"exits": words.slider, "samples": words.samples, "papers": words.papers}
    for key, heading in headings.items():
        pictures = [picture for picture in report.pictures if picture.question == key]
        printed = [table for table in report.printed if table.question == key]
        if pictures or printed or extras.get(key):
            yield _Section(key, heading, pictures, printed, 0 if key == "papers" else UNFOLDED)


def _prose(text: str) -> Markup:
    """Escaped, with commands, options and methods' names set as code."""
    return Markup(re.sub(r"`(layerlens [^`]+|[-a-z_]+)`", r"<code>\1</code>", str(escape(text))))


def _facts(report: Report) -> dict[str, str]:
    """The header. Among several runs, each fact lists their different values."""
    each = list(map(_facts_of, report.traces))
    headings = dict.fromkeys(heading for facts in each for heading in facts)
    facts = {key: "; ".join(dict.fromkeys(own[key] for own in each if key in own)) for key in headings}
    runs = {"Runs": ", ".join(map(_run_name, report.traces))} if len(each) > 1 else {}
    return runs | facts | {"Analysed": report.analysed.isoformat()}


def _facts_of(trace: BaseTrace) -> dict[str, str]:
    recorded = trace.provenance
    source = recorded.get("data") or recorded.get("imported_from") or "not recorded"
    counts = [f"{recorded['train_samples']:,} training"] if recorded.get("train_samples") else []
    counts += [f"{len(trace.rows('cal')):,} calibration", f"{len(trace.rows('test')):,} test"]
    if unlabelled := len(trace) - len(trace.rows(labelled=True)):
        counts.append("no labels" if unlabelled == len(trace) else f"{unlabelled:,} unlabelled")
    outputs = counted(len(trace.classes), "class", "classes") if isinstance(trace, Trace) else "regression"
    return {
        "Model": recorded.get("model") or "imported predictions",
        "Data": _text(source),
        "Samples": ", ".join(counts),
        "Outputs": f"{counted(len(trace.layers), 'layer')}, {outputs}",
    }


def _run_name(trace: BaseTrace) -> str:
    return trace.path.resolve().name if trace.path else ""


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {part}" for name, part in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _provenance(trace: BaseTrace) -> dict[str, str]:
    """Names but no paths, since a report is for sending to others."""
    known = {key.replace("_", " "): trace.provenance.get(key) for key in PROVENANCE}
    described = {key: _text(value) for key, value in known.items() if value is not None}
    return {"run": _run_name(trace), "trace": trace.id or "", **described}
