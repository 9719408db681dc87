"""`analyze`: computes the tables that apply to a run and saves them, marked with the trace that they came from."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from layerlens.analysis.calibrators import CALIBRATORS
from layerlens.errors import LayerlensError, NotApplicable, require_choice
from layerlens.files.access import parquet_bytes, read_parquet
from layerlens.planning.policy import POLICY_TABLES, WITH_POLICY, Policy
from layerlens.tables.breakdown import breakdown
from layerlens.tables.comparison import COMPARISONS
from layerlens.tables.exit_outcomes import exits_by
from layerlens.tables.registry import COSTLY_GROUP, GROUPS, TABLES, Omissions, Table, is_small, listed
from layerlens.trace import BaseTrace, RegressionTrace, Trace, load
from layerlens.trace.folder.derived import COMPARISON, Origin, our_files, publish, require_free, unchanged
from layerlens.trace.folder.latency import CERTIFIED
from layerlens.trace.folder.manifest import MANIFEST
from layerlens.trace.predictors import TRANSFORMS


@dataclass(frozen=True)
class Analysis:
    """`left_out` gives the reason for each table, or part of one, that does not apply."""

    tables: dict[str, pd.DataFrame]
    left_out: dict[str, str]
    folder: Path


def analyze(
    run: str | Path | Trace | RegressionTrace,
    *,
    only: str | Iterable[str] | None = None,
    on: str | None = None,
    by: str | Iterable[str] | None = None,
    **options: Any,
) -> Analysis:
    """Compute the tables that apply to a run, and write them to RUN/tables.

    Parameters
    ----------
    run : path, or a saved trace
    only : str, or several, optional
        Any of the groups `calibration`, `calibrators`, `decisions`, `policies`, `anytime` and `sets`. By default
        all, but `calibrators` only if the trace is small.
    on : str, optional
        A transform of the trace, such as `product`, or a calibrator. Its tables go to RUN/tables/ON.
    by : str, or several, optional
        `class`, `prediction` or a column of the trace's metadata. The tables `calibration_by`, `decisions_by`,
        `exits_by` and `sets_by` then have rows for each of its values. Everything is still fitted on all of `cal`.
    **options
        Each, such as `bins` or `alpha`, goes to the tables that take it.

    Returns
    -------
    Analysis
        The tables by name, and the reasons for those that were left out.
    """
    trace = load(run) if isinstance(run, str | Path) else run
    if trace.path is None or trace.id is None:
        raise LayerlensError("This trace has no run folder. Save it first, or call the functions of layerlens.tables.")
    home, folder = trace.path, trace.path / "tables" / (on or "")
    origin = Origin((trace.id,), Origin.of([home]).policy)
    for group in (groups := listed(only, GROUPS)):
        require_choice("analysis", group, GROUPS)
    is_large = isinstance(trace, Trace) and not is_small(trace)
    is_put_off = only is None and is_large and len(trace.rows("test", labelled=True)) > 0
    if is_put_off:
        groups.remove(COSTLY_GROUP)
    for option in options:
        require_choice("option", option, sorted({name for table in TABLES.values() for name in table.options}))
    columns = list(dict.fromkeys(listed(by, ())))
    for column in columns:
        breakdown(trace, column)  # A mistyped name is refused before the work begins.
    if on is not None:
        require_choice("transform of a classifier's trace", on, TRANSFORMS if isinstance(trace, Trace) else ())
        trace = _transformed(trace, on, options)
    wanted = {name: table for name, table in TABLES.items() if table.group in groups}
    jobs = {
        name: partial(_run, table, trace, columns, options)
        for name, table in wanted.items()
        if table.applies(trace) and (columns or not table.is_breakdown)
    }
    require_free(folder, map(_file_name, jobs))
    if isinstance(trace, Trace):
        _read_together(trace, (transform for name in jobs for transform in wanted[name].reads), options)
    analysis = _compute(jobs, folder)
    with unchanged([home], origin if wanted.keys() & WITH_POLICY else origin.without_policy()):
        _save(analysis, origin, replaced=wanted)
    if is_put_off:
        command = shlex.join(["layerlens", "analyze", str(home), "--only", COSTLY_GROUP, *(["--on", on] if on else [])])
        analysis.left_out[COSTLY_GROUP] = f"it is slow on a trace of this size. Ask for it with `{command}`"
    if isinstance(trace, RegressionTrace):
        tried = {wanted[name].group for name in jobs}
        analysis.left_out.update({group: "it is for classifiers" for group in groups if group not in tried})
    return analysis


def _run(table: Table, trace: BaseTrace, columns: Sequence[str], options: Mapping[str, Any]) -> pd.DataFrame:
    taken = {name: value for name, value in options.items() if name in table.options}
    if not table.is_breakdown:
        return table.compute(trace, **taken)
    frames = [table.compute(trace, column, **taken) for column in columns]
    return Omissions(frames[0].attrs.get("left_out", {})).join(frames)


def _transformed(trace: Any, name: str, options: Mapping[str, Any]) -> Trace:
    """The option of a transform's name holds its arguments."""
    return trace.calibrated(name) if name in CALIBRATORS else getattr(trace, name)(**options.get(name) or {})


def _read_together(trace: Trace, transforms: Iterable[str], options: Mapping[str, Any]) -> None:
    transformed = []
    for name in dict.fromkeys(transforms):
        with suppress(NotApplicable):
            transformed.append(_transformed(trace, name, options))
    trace.read_together(transformed, "test")


def compare(traces: Sequence[Trace]) -> Analysis:
    """Write the tables that compare saved runs, into a folder named `comparison` beside the first.

    Parameters
    ----------
    traces : sequence of Trace
        Saved runs of classifiers. Those that differ only in their seed are averaged.
    """
    runs = [trace.path for trace in traces if trace.path]
    if len(runs) < len(traces):
        raise LayerlensError(
            "Only saved runs have a place for their comparison. Call tables.compare_policies directly."
        )
    jobs = {name: partial(function, traces) for name, function in COMPARISONS.items()}
    origin = Origin(tuple(sorted(trace.id or "" for trace in traces)))
    analysis = _compute(jobs, comparison_folder(runs) / "tables")
    with unchanged(runs, origin):
        _save(analysis, origin, replaced=jobs)
    return analysis


def save_policy(policy: Policy, trace: Trace) -> dict[str, pd.DataFrame]:
    """Write RUN/policy.json, and its tables."""
    assert trace.path
    assert trace.id
    jobs = {name: partial(TABLES[name].compute, trace, policy) for name in POLICY_TABLES if len(trace.rows("test"))}
    analysis = _compute(jobs, trace.path / "tables")
    with unchanged([trace.path], Origin((trace.id,))):
        require_free(analysis.folder, map(_file_name, jobs))
        before = _saved_exits_by(trace, analysis.folder)
        policy.save(trace.path)
        saved = replace(analysis, tables=analysis.tables | _exits_by_again(trace, before))
        _save(saved, Origin.of([trace.path]), replaced=WITH_POLICY)
    return analysis.tables


def _saved_exits_by(trace: Trace, folder: Path) -> pd.DataFrame | None:
    made_from = our_files(folder).get(_file_name("exits_by"))
    if made_from is None or made_from.traces != (trace.id,):
        return None
    return read_parquet(folder / _file_name("exits_by")).to_pandas()


def _exits_by_again(trace: Trace, saved: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    """The `saved` table, if there is one, with the rows of the run's new policy in place of the old one's."""
    if saved is None:
        return {}
    frames = []
    with suppress(NotApplicable):
        frames = [exits_by(trace, column, policy=CERTIFIED) for column in saved["by"].unique()]
    return {"exits_by": pd.concat([*frames, saved[saved["policy"] != CERTIFIED]], ignore_index=True)}


def distinct_runs(runs: Sequence[str | Path]) -> list[Path]:
    """Each run once. `runs/*` also matches the folder of an earlier comparison, which is no run."""
    paths = [Path(run).expanduser() for run in runs]
    kept = [run for run in paths if len(paths) == 1 or run.name != COMPARISON or (run / MANIFEST).exists()]
    return list({run.resolve(): run for run in kept}.values())


def comparison_folder(runs: Sequence[Path]) -> Path:
    folder = (runs[0].parent if runs[0].name not in ("", "..") else runs[0].resolve().parent) / COMPARISON
    if (folder / MANIFEST).exists():
        raise LayerlensError(f"{folder} is a run, but that is where runs are compared. Rename it.")
    return folder


def _file_name(table: str) -> str:
    return f"{table}.parquet"


def _compute(jobs: Mapping[str, Callable[[], pd.DataFrame]], folder: Path) -> Analysis:
    omissions, tables = Omissions(), {}
    for name, compute in jobs.items():
        with omissions.attempt(name):
            tables[name] = compute()
            omissions.update(tables[name].attrs.get("left_out", {}))
    if not tables and omissions:
        raise NotApplicable(f"Nothing could be computed: {next(iter(omissions.values()))}.")
    return Analysis(tables, dict(omissions), folder)


def _save(analysis: Analysis, origin: Origin, replaced: Iterable[str]) -> None:
    """Write the tables. Those that are `replaced` but no longer apply go, as do those of other traces."""
    files = {}
    for name, frame in analysis.tables.items():
        frame.attrs["trace"] = "+".join(origin.traces)
        content = parquet_bytes(pa.Table.from_pandas(frame, preserve_index=False))
        files[_file_name(name)] = content, origin if name in WITH_POLICY else origin.without_policy()
    require_free(analysis.folder, files)
    others = [name for name, made_from in our_files(analysis.folder).items() if made_from.traces != origin.traces]
    publish(analysis.folder, files, outdated=[*map(_file_name, replaced), *others])


def read_tables(folder: Path, present: Origin) -> dict[str, pd.DataFrame]:
    """The saved tables that came from the `present` trace and policy, and no stale ones."""
    files = [folder / name for name, origin in our_files(folder).items() if origin.holds_in(present)]
    return {file.stem: read_parquet(file).to_pandas() for file in files}
