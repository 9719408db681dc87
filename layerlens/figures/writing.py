"""`figures`: writes every figure and printed table that the saved tables allow, and the report."""

import io
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from layerlens.errors import LayerlensError, require_choice
from layerlens.figures.catalogue import Entry, Tables
from layerlens.figures.paper_tables import PRINTED
from layerlens.figures.sheets import SHEETS
from layerlens.figures.style import styled
from layerlens.figures.typeset import WRITERS, Miss, Printed
from layerlens.planning.chance import chance_warning
from layerlens.planning.policy import POLICY_TABLES
from layerlens.report.page import Picture, PrintedTable, Report, render_report
from layerlens.report.privacy import without_samples
from layerlens.tables.saving import comparison_folder, distinct_runs, read_tables
from layerlens.trace import BaseTrace, Trace, load
from layerlens.trace.folder.derived import (
    REPORT,
    Origin,
    our_files,
    publish,
    require_free,
    require_unchanged,
    unchanged,
)
from layerlens.trace.folder.latency import CERTIFIED
from layerlens.trace.full_model import with_classifier

# With no date in them, the same tables give the same files.
FORMATS = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclass(frozen=True)
class Drawn:
    """`missing` lists the figures and tables that were not made, under what they lack."""

    folder: Path
    figures: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    missing: dict[str, list[str]] = field(default_factory=dict)


def regenerate(
    runs: str | Path | Sequence[str | Path],
    output: str | Path | None = None,
    *,
    formats: Sequence[str] = ("png", "pdf"),
    on: str | None = None,
    samples: bool = True,
    overwrite: bool = False,
) -> list[Drawn]:
    """Draw every figure, print every table and write report.html, from the tables that `analyze` saved.

    Parameters
    ----------
    runs : path, or several
        Run folders. Several classifiers' runs also get their comparison drawn.
    output : path, optional
        The folder to draw in, by default RUN/figures. In it, several runs get a folder each.
    formats : sequence of str
        Any of `png`, `pdf` and `svg`.
    on : str, optional
        Draw the tables of this transform, as saved by `analyze(run, on=...)`.
    samples : bool
        With False, no file in the folder holds an id, picture, text or metadata value of your samples.
    overwrite : bool
        Also replace files that layerlens did not write.

    Returns
    -------
    list of Drawn
        What was written, per folder.
    """
    for name in formats:
        require_choice("format", name, FORMATS)
    traces = {run: load(run) for run in distinct_runs([runs] if isinstance(runs, str | Path) else runs)}
    sources = [(run, [run]) for run in traces]
    classifiers = [run for run, trace in traces.items() if isinstance(trace, Trace)]
    if len(classifiers) > 1 and on is None:
        sources.append((comparison_folder(classifiers), classifiers))
    names = [home.resolve().name for home, _ in sources]
    jobs = []
    for number, (home, members) in enumerate(sources):
        origin = Origin(tuple(sorted(traces[run].id or "" for run in members)), Origin.of(members).policy)
        if not (tables := read_tables(saved := home / "tables" / (on or ""), origin)):
            command = " ".join(["layerlens analyze", *map(str, members), *(["--on", on] if on else [])])
            raise LayerlensError(f"{home} has no tables that are up to date. Run `{command}` first.")
        own = names[number] + (f"-{number}" if names.count(names[number]) > 1 else "")
        folder = home / "figures" / (on or "") if output is None else Path(output, own if len(traces) > 1 else "")
        shown = _shown(tables, own_traces := [traces[run] for run in members], samples)
        report = Report(names[number], own_traces, shown, _day_saved(saved, tables), on)
        jobs.append((report, members, origin, folder))
    results = []
    for report, members, origin, folder in jobs:
        drawn, files = _draw(report, folder, formats)
        require_unchanged(members, origin)
        # A run that is drawn elsewhere may be read-only, and so cannot be locked.
        with unchanged(members, origin) if all(os.access(run, os.W_OK) for run in members) else nullcontext():
            if not overwrite:
                require_free(folder, files, remedy="Move it, or pass --overwrite.")
            publish(folder, {name: (content, origin) for name, content in files.items()}, outdated=our_files(folder))
        results.append(drawn)
    return results


def _day_saved(folder: Path, tables: Tables) -> date:
    """The tables' day and not today, so that drawing them again gives the same report."""
    newest = max((folder / f"{name}.parquet").stat().st_mtime for name in tables)
    return datetime.fromtimestamp(newest, UTC).date()


def _shown(tables: Tables, traces: Sequence[BaseTrace], samples: bool) -> Tables:
    if any(map(chance_warning, traces)):
        tables = _without_promises(tables)
    return tables if samples else without_samples(tables)


def _without_promises(tables: Tables) -> Tables:
    """For a run at chance, whose tables may date from before that was checked."""
    kept = {name: frame for name, frame in tables.items() if name not in POLICY_TABLES}
    if "targets" in kept:
        kept["targets"] = kept["targets"][kept["targets"]["policy"] != CERTIFIED]
    return kept


def _draw(report: Report, folder: Path, formats: Sequence[str]) -> tuple[Drawn, dict[str, bytes]]:
    """What there is to write in `folder`, and the content of each file."""
    drawn, pictures, printed, tables, ours = Drawn(folder), [], [], report.tables, our_files(folder)
    # A format that the folder already holds is drawn again, so that it is neither lost nor stale.
    formats = [kind for kind in FORMATS if kind in formats or any(name.endswith(f".{kind}") for name in ours)]
    files: dict[str, bytes] = {}
    has_labels = any(len(trace.rows("test", labelled=True)) for trace in report.traces)
    has_depth = any(len((with_classifier(t) if isinstance(t, Trace) else t).layers) > 1 for t in report.traces)
    for name, sheet, frame in SHEETS.available(tables, drawn.missing, has_labels, has_depth):
        with styled():
            sheet.make(figure := Figure(), frame, tables)
            _freeze_layout(figure)
            images = {kind: _encoded(figure, kind) for kind in dict.fromkeys(["png", *formats])}
        files |= {f"{name}.{kind}": images[kind] for kind in formats}
        pictures.append(Picture(name, sheet.question, sheet.title, sheet.caption, images["png"], figure.get_figwidth()))
        drawn.figures.append(name)
    for name, entry, frame in PRINTED.available(tables, drawn.missing, has_labels, has_depth):
        table = entry.make(frame, tables)
        files |= {f"table_{name}.{kind}": write(table).encode() for kind, write in WRITERS.items()}
        printed.append(_for_page(name, entry, table))
        drawn.tables.append(name)
    files[REPORT] = render_report(replace(report, pictures=pictures, printed=printed)).encode()
    return drawn, files


def _for_page(name: str, entry: Entry, table: Printed) -> PrintedTable:
    cells = ((row, column, cell) for row, line in enumerate(table.rows) for column, cell in enumerate(line))
    misses = frozenset((row, column) for row, column, cell in cells if isinstance(cell, Miss))
    return PrintedTable(
        name, entry.question, entry.title, table.full_caption, table.header, table.rows, table.numeric, misses
    )


def _freeze_layout(figure: Figure) -> None:
    """Solved once for all formats, and rounded: the solver's last digits vary from run to run."""
    if figure.axes and (engine := figure.get_layout_engine()):
        engine.execute(figure)
    # With any engine at all, even "none", savefig draws everything twice.
    with rc_context({"figure.constrained_layout.use": False, "figure.autolayout": False}):
        figure.set_layout_engine(None)
    for ax in figure.axes:
        ax.set_position(Bbox(ax.get_position(original=True).get_points().round(6)))


def _encoded(figure: Figure, kind: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=kind, metadata=FORMATS[kind])
    return file.getvalue()
