"""`analyze`: computes the tables that apply to a run and saves them, marked with the trace that they came from."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from layerlens.analysis.policies import POLICIES
from layerlens.errors import LayerlensError, NotApplicable, require_choice
from layerlens.planning.policy import Policy
from layerlens.store.derived import current_files, discard_derived, record_files
from layerlens.store.files import digest, read_parquet, write_result
from layerlens.store.runs import MANIFEST, read_manifest
from layerlens.tables.comparison import COMPARISONS
from layerlens.tables.registry import GROUPS, TABLES, Omissions, listed
from layerlens.trace import RegressionTrace, Trace, load

TRANSFORMS = ("scaled", "product", "caching", "ensemble", "laplace")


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
    **options: Any,
) -> Analysis:
    """Write RUN/tables, or with `on` the tables of that transform of the trace into RUN/tables/ON.

    Each of `options`, such as `bins` or `alpha`, goes to the tables that take it.
    """
    trace = load(run) if isinstance(run, str | Path) else run
    if trace.path is None or trace.id is None:
        raise LayerlensError("This trace has no run folder. Save it first, or call the functions of layerlens.tables.")
    folder, origin = trace.path / "tables" / (on or ""), trace.id
    for group in (groups := listed(only, GROUPS)):
        require_choice("analysis", group, GROUPS)
    taken = {name: inspect.signature(table.compute).parameters for name, table in TABLES.items()}
    for option in options:
        require_choice("option", option, sorted({key for keys in taken.values() for key in keys} - {"trace"}))
    if on is not None:
        require_choice("transform of a classifier's trace", on, TRANSFORMS if isinstance(trace, Trace) else ())
        trace = getattr(trace, on)(**((options.get("product") or {}) if on == "product" else {}))
    wanted = {name: table for name, table in TABLES.items() if table.group in groups}
    jobs = {
        name: partial(table.compute, trace, **{key: value for key, value in options.items() if key in taken[name]})
        for name, table in wanted.items()
        if table.applies(trace)
    }
    if isinstance(trace, Trace):
        _read_transforms(trace, groups, options.get("product") or {})
    analysis = _compute_and_save(jobs, folder, origin, wanted)
    if isinstance(trace, RegressionTrace):
        tried = {wanted[name].group for name in jobs}
        analysis.left_out.update({group: "it is for classifiers" for group in groups if group not in tried})
    return analysis


def _read_transforms(trace: Trace, groups: Sequence[str], product: dict[str, Any]) -> None:
    """The transforms that these groups' tables will ask for share one pass over the logits."""
    needed: dict[str, list[Callable[[], Trace]]] = {
        "calibration": [trace.scaled],
        "policies": [getattr(trace, kind.transform) for kind in POLICIES.values() if kind.transform],
        "anytime": [partial(trace.product, **product)],
    }
    transformed = []
    for transform in (transform for group in groups for transform in needed.get(group, ())):
        with suppress(NotApplicable):
            transformed.append(transform())
    trace.read_together(list(dict.fromkeys(transformed)), "test")


def compare(traces: Sequence[Trace]) -> Analysis:
    """Write the tables that compare saved runs, into a folder named `comparison` beside the first."""
    runs = [trace.path for trace in traces if trace.path]
    if len(runs) < len(traces):
        raise LayerlensError(
            "Only saved runs have a place for their comparison. Call tables.compare_policies directly."
        )
    jobs = {name: partial(function, traces) for name, function in COMPARISONS.items()}
    return _compute_and_save(jobs, comparison_folder(runs) / "tables", origin_of(runs), jobs)


def save_policy(policy: Policy, trace: Trace) -> dict[str, pd.DataFrame]:
    """Write RUN/policy.json, and replace the tables and figures of the one before."""
    assert trace.path
    assert trace.id
    policy.save(trace.path)
    names = [name for name in TABLES if name.startswith("certified")]
    discard_derived(trace.path, ["figures"])
    replace_rows(trace, "latency", {"policy": "certified"})
    jobs = {name: partial(TABLES[name].compute, trace, policy) for name in names if len(trace.rows("test"))}
    return _compute_and_save(jobs, trace.path / "tables", trace.id, names).tables


def replace_rows(trace: Trace, name: str, matching: dict[str, Any], add: dict[str, Any] | None = None) -> None:
    """In a table of measurements, which `analyze` cannot recompute: drop the `matching` rows, and `add` one."""
    assert trace.path
    assert trace.id
    file = trace.path / "tables" / f"{name}.parquet"
    rows = read_parquet(file).to_pylist() if file in current_files(file.parent, trace.id) else []
    rows = [row for row in rows if any(row[key] != value for key, value in matching.items())] + [add] * bool(add)
    _compute_and_save({name: partial(pd.DataFrame, rows)} if rows else {}, file.parent, trace.id, [name])


def comparison_folder(runs: Sequence[Path]) -> Path:
    folder = (runs[0].parent if runs[0].name not in ("", "..") else runs[0].resolve().parent) / "comparison"
    if (folder / MANIFEST).exists():
        raise LayerlensError(f"{folder} is a run, but that is where runs are compared. Rename it.")
    return folder


def origin_of(runs: Sequence[Path]) -> str:
    ids = sorted(read_manifest(run)["id"] for run in runs)
    return ids[0] if len(ids) == 1 else digest(ids)


def _compute_and_save(
    jobs: Mapping[str, Callable[[], pd.DataFrame]], folder: Path, origin: str, replaced: Iterable[str]
) -> Analysis:
    omissions, tables = Omissions(), {}
    for name, compute in jobs.items():
        with omissions.attempt(name):
            tables[name] = compute()
            omissions.update(tables[name].attrs.get("left_out", {}))
    if not tables and omissions:
        raise NotApplicable(f"Nothing could be computed: {next(iter(omissions.values()))}.")
    for name, frame in tables.items():
        frame.attrs["trace"] = origin
        write_result(frame, folder / f"{name}.parquet", overwrite=True)
    record_files(folder, [f"{name}.parquet" for name in tables], origin, [f"{name}.parquet" for name in replaced])
    return Analysis(tables, dict(omissions), folder)


def read_tables(folder: Path, origin: str) -> dict[str, pd.DataFrame]:
    """The saved tables that came from `origin`, and no stale ones."""
    return {file.stem: read_parquet(file).to_pandas() for file in current_files(folder, origin)}
