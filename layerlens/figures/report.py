"""report.html: one file with the findings, figures, tables and provenance, that needs no network."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, FileSystemLoader

from layerlens.figures.catalogue import Tables
from layerlens.figures.typeset import Miss, Printed
from layerlens.report.summary import chance_warnings, comparison_findings, findings, headline
from layerlens.tables.measures import measure_in
from layerlens.trace import BaseTrace

SHOWN = ("model", "weights", "probe", "heads", "data", "imported_from", "train_samples", "preprocessing", "training")
SHOWN_AFTER = ("precision", "device", "seed", "layerlens")
PIXELS_PER_INCH = 105


def render_report(
    title: str,
    traces: Sequence[BaseTrace],
    tables: Tables,
    figures: Sequence[tuple[str, str, bytes, float]],
    printed: Sequence[tuple[str, str, Printed]],
) -> str:
    """`figures` holds each one's name, caption, PNG and width in inches."""
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    environment.tests["miss"] = lambda cell: isinstance(cell, Miss)
    aimed, measure = [], None
    if "targets" in tables:
        measure = measure_in(tables["targets"])
        aimed = tables["targets"][["policy", "target", measure, "cost"]].to_dict("records")
    return environment.get_template("report.html.jinja").render(
        title=title,
        warnings=chance_warnings(traces),
        headline=headline(traces[0]) if len(traces) == 1 else f"{len(traces)} runs",
        findings=findings(tables) | comparison_findings(tables),
        targets=aimed,
        measure=measure,
        figures=[
            (name, text, b64encode(png).decode(), round(inches * PIXELS_PER_INCH))
            for name, text, png, inches in figures
        ],
        tables=printed,
        provenance=list(map(_provenance, traces)),
    )


def _provenance(trace: BaseTrace) -> dict[str, Any]:
    """Names but no paths, since a report is for sending to others."""
    known = {key: value for key in (*SHOWN, *SHOWN_AFTER) if (value := trace.provenance.get(key)) is not None}
    for key, value in known.items():
        known[key] = ", ".join(f"{name} {part}" for name, part in value.items()) if isinstance(value, dict) else value
    return {
        "run": PurePath(trace.path or "").name,
        "trace": trace.id,
        **{key.replace("_", " "): v for key, v in known.items()},
    }
