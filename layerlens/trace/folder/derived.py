"""Folders of tables and figures. Each has an index of the files that layerlens wrote, and of what it made them from.

A file is ours only while its checksum is in the index, so one that the user has written or edited is never replaced.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from layerlens.errors import LayerlensError
from layerlens.files.access import (
    digest,
    file_digest,
    in_the_way,
    read_document,
    read_json,
    write_bytes,
    write_document,
)
from layerlens.trace.folder.manifest import MANIFEST, present_manifest

FORMAT, VERSION = "layerlens-files", 1
INDEX, VERSION_1_INDEX = "layerlens-files.json", ".layerlens.json"
LOCK = ".layerlens-derived.lock"
POLICY = "policy.json"
REPORT = "report.html"
COMPARISON = "comparison"


@dataclass(frozen=True)
class Origin:
    """What a file was made from: the ids of `traces`, and a hash of the run's policy file if it depends on that."""

    traces: tuple[str, ...]
    policy: str | None = None

    @classmethod
    def of(cls, runs: Sequence[Path]) -> "Origin":
        """What these runs hold now. A comparison of several depends on no policy."""
        ids = sorted(present_manifest(run)["id"] for run in runs if (run / MANIFEST).exists())
        if len(runs) > 1:
            return cls(tuple(ids))
        return cls(tuple(ids), file_digest(runs[0] / POLICY) if (runs[0] / POLICY).is_file() else "none")

    def without_policy(self) -> "Origin":
        return replace(self, policy=None)

    def holds_in(self, present: "Origin") -> bool:
        # Version 1 recorded the traces of a comparison as one hash.
        same_traces = self.traces in (present.traces, (digest(present.traces),))
        return same_traces and self.policy in (None, present.policy)


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Held briefly by whatever changes a run's trace, policy or derived files. Its holder may take it again."""
    lock = FileLock(run.resolve() / LOCK, is_singleton=True)
    with ExitStack() as held:
        try:
            held.enter_context(lock)
        except OSError as error:
            raise LayerlensError(f"Cannot write {run}: {error.strerror}.") from error
        yield


def require_unchanged(runs: Sequence[Path], origin: Origin) -> None:
    if not origin.holds_in(present := Origin.of(runs)):
        what = "policy" if origin.traces == present.traces else "trace"
        where = " or ".join(map(str, runs))
        raise LayerlensError(f"The {what} of {where} has changed since this command began. Run the command again.")


@contextmanager
def unchanged(runs: Sequence[Path], origin: Origin) -> Iterator[None]:
    """Refuses unless the runs still hold `origin`, and keeps them so until the block ends."""
    with ExitStack() as locks:
        for run in sorted(run.resolve() for run in runs):
            locks.enter_context(locked(run))
        require_unchanged(runs, origin)
        yield


def our_files(folder: Path) -> dict[str, Origin]:
    """The files in `folder` that are as layerlens wrote them."""
    listed = read_document(folder / INDEX, FORMAT, VERSION)["files"] if (folder / INDEX).exists() else []
    origins = {(name, checksum): Origin(tuple(traces), policy) for name, checksum, traces, policy in listed}
    unchecked = read_json(folder / VERSION_1_INDEX) if (folder / VERSION_1_INDEX).exists() else {}
    ours = {}
    for name in dict.fromkeys([*(name for name, _ in origins), *unchecked]):
        if Path(name).name != name or not (folder / name).is_file():
            continue
        if origin := origins.get((name, file_digest(folder / name))):
            ours[name] = origin
        elif name in unchecked:
            ours[name] = Origin((unchecked[name],))
    return ours


def require_free(folder: Path, names: Iterable[str], remedy: str = "Move it.") -> None:
    """Refuses if something of the user's has one of these names."""
    ours = our_files(folder)
    for name in names:
        if name not in ours and ((folder / name).exists() or (folder / name).is_symlink()):
            raise in_the_way(folder / name, remedy)


def publish(folder: Path, files: Mapping[str, tuple[bytes, Origin]], outdated: Iterable[str] = ()) -> None:
    """Write `files`, each with its content and origin, and delete those of the `outdated` that are ours."""
    ours = our_files(folder)
    old = {name: _entry(name, file_digest(folder / name), origin) for name, origin in ours.items()}
    new = {name: _entry(name, digest(content), origin) for name, (content, origin) in files.items()}
    deleted = ours.keys() & set(outdated) - files.keys()
    if not files and not deleted:
        return
    # The index lists both for now, so that whatever a killed command leaves is still ours.
    write_document({"files": [*old.values(), *new.values()]}, folder / INDEX, FORMAT, VERSION)
    (folder / VERSION_1_INDEX).unlink(missing_ok=True)
    for name in deleted:
        (folder / name).unlink()
    for name, (content, _) in files.items():
        write_bytes(content, folder / name)
    kept = [entry for name, entry in sorted((old | new).items()) if name not in deleted]
    if kept:
        write_document({"files": kept}, folder / INDEX, FORMAT, VERSION)
    else:
        (folder / INDEX).unlink()


def _entry(name: str, checksum: str, origin: Origin) -> tuple[str, str, tuple[str, ...], str | None]:
    return name, checksum, origin.traces, origin.policy


def discard(top: Path, is_outdated: Callable[[Origin], bool] = lambda _: True) -> None:
    """Delete our outdated files in the folder `top` and below."""
    for folder in {index.parent for name in (INDEX, VERSION_1_INDEX) for index in top.rglob(name)}:
        publish(folder, {}, [name for name, origin in our_files(folder).items() if is_outdated(origin)])


def require_discardable_reports(run: Path) -> None:
    """A report of ours that was edited, or has lost its index, would go on showing the old results."""
    for report in (run / "figures").rglob(REPORT):
        if report.name not in our_files(report.parent) and b" layerlens</title>" in report.read_bytes():
            raise LayerlensError(
                f"{report} would be out of date, but it may have been edited, so layerlens will not delete it. "
                f"Move or delete {report.parent}."
            )


def discard_results_of_trace(run: Path, trace_id: str | None) -> None:
    """The run's tables and figures, and those of the comparison beside it if that has the trace in it."""
    require_discardable_reports(run)
    for kind in ("tables", "figures"):
        discard(run / kind)
        discard(run.resolve().parent / COMPARISON / kind, lambda origin: trace_id in origin.traces)
