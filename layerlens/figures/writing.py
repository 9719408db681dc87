"""`figures`: writes every figure and printed table that the saved tables allow, and the report."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from layerlens.errors import LayerlensError, require_choice
from layerlens.figures.catalogue import Tables
from layerlens.figures.paper_tables import PRINTED
from layerlens.figures.report import render_report
from layerlens.figures.sheets import SHEETS
from layerlens.figures.style import styled
from layerlens.figures.typeset import WRITERS
from layerlens.files.access import replacing
from layerlens.tables.saving import comparison_folder, distinct_runs, origin_of, read_tables
from layerlens.trace import Trace, load
from layerlens.trace.folder.derived import our_files, record_files
from layerlens.trace.folder.runs import read_manifest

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
    overwrite: bool = False,
) -> list[Drawn]:
    """Draw into RUN/figures, or `output`. There, several runs get a folder each, as does their comparison."""
    for name in formats:
        require_choice("format", name, FORMATS)
    paths = distinct_runs([runs] if isinstance(runs, str | Path) else runs)
    sources = [(run, [run]) for run in paths]
    classifiers = [run for run in paths if read_manifest(run)["task"] == Trace.TASK]
    if len(classifiers) > 1 and on is None:
        sources.append((comparison_folder(classifiers), classifiers))
    names = [home.resolve().name for home, _ in sources]
    jobs = []
    for number, (home, members) in enumerate(sources):
        if not (tables := read_tables(home / "tables" / (on or ""), origin_of(members))):
            command = " ".join(["layerlens analyze", *map(str, members), *(["--on", on] if on else [])])
            raise LayerlensError(f"{home} has no tables that are up to date. Run `{command}` first.")
        own = names[number] + (f"-{number}" if names.count(names[number]) > 1 else "")
        folder = home / "figures" / (on or "") if output is None else Path(output, own if len(paths) > 1 else "")
        jobs.append((names[number] + (f", {on}" if on else ""), members, tables, folder))
    return [_write_all(*job, formats, overwrite) for job in jobs]


def _write_all(
    title: str, runs: list[Path], tables: Tables, folder: Path, formats: Sequence[str], overwrite: bool
) -> Drawn:
    drawn, pictures, texts, ours = Drawn(folder), [], [], our_files(folder)
    # A format that the folder already holds is drawn again, so that it is neither lost nor stale.
    formats = [kind for kind in FORMATS if kind in formats or any(name.endswith(f".{kind}") for name in ours)]
    files: dict[str, bytes] = {}
    for name, sheet, frame in SHEETS.available(tables, drawn.missing):
        with styled():
            sheet.make(figure := Figure(), frame, tables)
            _freeze_layout(figure)
            images = {kind: _encoded(figure, kind) for kind in dict.fromkeys(["png", *formats])}
        files |= {f"{name}.{kind}": images[kind] for kind in formats}
        pictures.append((name, sheet.caption, images["png"], figure.get_figwidth()))
        drawn.figures.append(name)
    for name, entry, frame in PRINTED.available(tables, drawn.missing):
        texts.append((name, entry.caption, entry.make(frame, tables)))
        files |= {f"table_{name}.{kind}": write(texts[-1][2]).encode() for kind, write in WRITERS.items()}
        drawn.tables.append(name)
    files["report.html"] = render_report(title, list(map(load, runs)), tables, pictures, texts).encode()

    if not overwrite and (foreign := [name for name in files if name not in ours and (folder / name).exists()]):
        raise LayerlensError(f"{folder / foreign[0]} was not written by layerlens. Move it, or pass --overwrite.")
    record_files(folder, files, origin_of(runs), outdated=ours)
    for name, content in files.items():
        with replacing(folder / name) as temporary:
            temporary.write_bytes(content)
    return drawn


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
