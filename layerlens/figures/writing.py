"""`figures`: draws every sheet that the saved tables allow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from layerlens.errors import LayerlensError
from layerlens.figures.sheets import SHEETS, Tables
from layerlens.figures.style import styled
from layerlens.store.derived import record_files
from layerlens.store.files import replacing
from layerlens.tables.saving import comparison_folder, origin_of, read_tables


@dataclass(frozen=True)
class Drawn:
    """`skipped` lists, under each missing table, the figures that need it."""

    folder: Path
    files: list[Path] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=dict)


def regenerate(
    runs: str | Path | Sequence[str | Path], output: str | Path | None = None, *, on: str | None = None
) -> list[Drawn]:
    """Draw into RUN/figures, or `output`. There, several runs get a folder each, as does their comparison."""
    paths = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)]
    sources = [(run, [run]) for run in paths]
    if len(paths) > 1 and on is None:
        sources.append((comparison_folder(paths), paths))
    names = [home.resolve().name for home, _ in sources]
    jobs = []
    for number, (home, members) in enumerate(sources):
        if not (tables := read_tables(home / "tables" / (on or ""), origin := origin_of(members))):
            command = " ".join(["layerlens analyze", *map(str, members), *(["--on", on] if on else [])])
            raise LayerlensError(f"{home} has no tables that are up to date. Run `{command}` first.")
        own = names[number] + (f"-{number}" if names.count(names[number]) > 1 else "")
        folder = home / "figures" / (on or "") if output is None else Path(output, own if len(paths) > 1 else "")
        jobs.append((tables, folder, origin))
    return [_draw_all(*job) for job in jobs]


def _draw_all(tables: Tables, folder: Path, origin: str) -> Drawn:
    drawn, of_classifier = Drawn(folder), not {"intervals", "compare_layers"} & tables.keys()
    for name, sheet in SHEETS.items():
        frame = tables.get(sheet.table)
        if frame is None or (sheet.column and (sheet.column not in frame or frame[sheet.column].isna().all())):
            if sheet.expected and of_classifier:
                drawn.skipped.setdefault(sheet.table, []).append(name)
            continue
        drawn.files.append(folder / f"{name}.png")
        with styled(), replacing(drawn.files[-1]) as temporary:
            sheet.draw(figure := Figure(), frame, tables)
            figure.savefig(temporary, format="png")
    record_files(folder, [file.name for file in drawn.files], origin, [f"{name}.png" for name in SHEETS])
    return drawn
