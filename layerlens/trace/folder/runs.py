"""A run folder's life: complete, unfinished or refused, and written by one process at a time."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from layerlens.errors import LayerlensError
from layerlens.files.access import Damaged, discard_half_written, in_the_way, write_document, write_json
from layerlens.trace.folder.derived import discard_results_of_trace, locked, require_discardable_reports
from layerlens.trace.folder.latency import LATENCY, latency_rows
from layerlens.trace.folder.manifest import (
    EXCERPTS,
    FORMAT,
    LAPLACE,
    MANIFEST,
    SAMPLES,
    THUMBNAILS,
    UNFINISHED,
    VERSION,
    listed_files,
    present_manifest,
    unfinished_work,
)

LOCK = ".lock"
STAGING = ".staging"
NUMBERED = "[0-9]" * 5 + ".parquet"
TRACE_FILES = (
    SAMPLES,
    f"predictions/part-{NUMBERED}",
    f"logits/cal-{NUMBERED}",
    f"logits/test-{NUMBERED}",
    THUMBNAILS,
    EXCERPTS,
    LAPLACE,
)
RESERVED = (MANIFEST, "features", "heads", "corrupted", *TRACE_FILES)


class RunWriter:
    """Stages a trace beside the run's present one, which stays whole until `commit`."""

    def __init__(self, run: Path, command: str, overwrite: bool) -> None:
        self.run, self.command, self.overwrite = run, command, overwrite
        self.present: dict[str, Any] | None = None
        # Until it is read, a damaged manifest could be anyone's. Our samples beside it say that it is ours.
        with suppress(Damaged) if overwrite and (run / SAMPLES).exists() else nullcontext():
            self.present = present_manifest(run) if (run / MANIFEST).exists() else None

    def begin(self, settings: dict[str, Any]) -> None:
        """Mark the run as unfinished. Unfinished work under other `settings` is only given up on request."""
        begun = unfinished_work(self.run)
        if begun and not self.present and any(self.run.glob("features/*/*")):
            self.require_same(begun | begun["settings"], {"command": self.command} | settings)
        write_json({"command": self.command, "settings": settings}, self.run / UNFINISHED)

    def staging(self, key: str | None) -> Path:
        """The folder to stage in. It keeps what an interrupted command staged under the same `key`, and no other."""
        folder = self.run / STAGING / (key or uuid.uuid4().hex)
        for other in set(folder.parent.glob("*")) - {folder}:
            shutil.rmtree(other, ignore_errors=True)
        return folder

    def require_same(self, present: dict[str, Any], wanted: dict[str, Any]) -> None:
        changed = [key for key in wanted if present.get(key) != wanted[key]]
        if changed and not self.overwrite:
            raise LayerlensError(
                f"{self.run} already holds a run with other {', '.join(changed)}. "
                "Choose another folder, or pass --overwrite to replace it."
            )

    def require_replaceable(self) -> None:
        """Call it once the trace is known to change, so that a refusal comes before the work and not at `commit`."""
        require_discardable_reports(self.run)
        if self.present and not self.overwrite and latency_rows(self.run):
            raise LayerlensError(
                f"{self.run / 'tables' / LATENCY} has latencies that were measured for the present trace, and would be "
                "lost with it. Choose another folder, or pass --overwrite to discard them."
            )

    def abandon(self) -> None:
        """The present trace no longer counts, so the run is unfinished until the next commit."""
        with locked(self.run):
            self.require_replaceable()
            discard_results_of_trace(self.run, self.present["id"] if self.present else None)
            (self.run / MANIFEST).unlink(missing_ok=True)
        self.present = None

    def commit(self, staging: Path, manifest: dict[str, Any]) -> None:
        """Replace the run's trace by the staged one. Tables and figures stay only if its content is the same."""
        with locked(self.run):
            _require_only_listed_files(self.run, self.present)
            if not self.present or self.present["id"] != manifest["id"]:
                self.abandon()
            (self.run / MANIFEST).unlink(missing_ok=True)
            for pattern in TRACE_FILES:
                for old in self.run.glob(pattern):
                    old.unlink()
                for new in staging.glob(pattern):
                    target = self.run / new.relative_to(staging)
                    target.parent.mkdir(exist_ok=True)
                    new.replace(target)
            write_document(manifest, self.run / MANIFEST, FORMAT, VERSION)
        self.present = present_manifest(self.run)


@contextmanager
def exclusive(lock: Path, guarded: Path) -> Iterator[None]:
    """Refuse a second writer. The system frees the lock when its holder dies."""
    if lock.is_file() and lock.stat().st_size:
        raise in_the_way(lock)
    held = FileLock(lock, timeout=0)
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held.acquire()
    except Timeout as error:
        raise LayerlensError(f"Another process is writing {guarded}. Wait for it, or choose another.") from error
    except OSError as error:
        raise LayerlensError(f"Cannot write {guarded}: {error.strerror}.") from error
    try:
        yield
    finally:
        held.release()


@contextmanager
def writing_run(run: Path, command: str, overwrite: bool) -> Iterator[RunWriter]:
    """The right to write a run, unless another process has it or something of the user's is in the way."""
    was_unfinished = unfinished_work(run) is not None
    if not was_unfinished:
        reserved = (UNFINISHED, STAGING) if (run / MANIFEST).exists() else (UNFINISHED, STAGING, *RESERVED)
        if taken := [path for pattern in reserved for path in run.glob(pattern)]:
            raise LayerlensError(f"{taken[0]} is in the way, and is not part of a run. Choose another folder.")
    with exclusive(run / LOCK, run):
        writer = RunWriter(run, command, overwrite)
        _require_only_listed_files(run, writer.present)
        for name in (MANIFEST, UNFINISHED):
            discard_half_written(run, name)
        try:
            yield writer
        except LayerlensError:
            if not was_unfinished:
                _tidy_if_complete(run)
            raise
        _tidy_if_complete(run)


def discard_derived_run(run: Path) -> None:
    """Delete the trace in `run`, if it was derived from another trace. Any other file there stays."""
    with suppress(LayerlensError):
        manifest = present_manifest(run)
        for name in (*listed_files(manifest), MANIFEST) if "clean_trace" in manifest["provenance"] else ():
            (run / name).unlink(missing_ok=True)


def _require_only_listed_files(run: Path, manifest: dict[str, Any] | None) -> None:
    if manifest:
        found = {path.relative_to(run).as_posix() for pattern in TRACE_FILES for path in run.glob(pattern)}
        if unlisted := found - listed_files(manifest):
            raise in_the_way(run / min(unlisted))


def _tidy_if_complete(run: Path) -> None:
    if (run / MANIFEST).exists():
        shutil.rmtree(run / STAGING, ignore_errors=True)
        (run / UNFINISHED).unlink(missing_ok=True)
