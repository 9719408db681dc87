"""A run folder's life: complete, unfinished or refused, and written by one process at a time."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from layerlens.errors import LayerlensError
from layerlens.store.derived import discard_derived
from layerlens.store.files import read_json, require_known_version, write_json

FORMAT = "layerlens-trace"
VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"
LOCK = ".lock"
TRACE_FILES = (
    "samples.parquet",
    "predictions/part-[0-9]*.parquet",
    "logits/cal-[0-9]*.parquet",
    "logits/test-[0-9]*.parquet",
    "thumbnails.parquet",
    "laplace.safetensors",
)
RESERVED = (MANIFEST, "features", "heads", "corrupted", *TRACE_FILES)


def read_manifest(run: Path) -> dict[str, Any]:
    if not (run / MANIFEST).exists():
        if (run / UNFINISHED).exists():
            command = read_json(run / UNFINISHED)["command"]
            raise LayerlensError(f"{run} is unfinished. Run the same `layerlens {command}` again to finish it.")
        raise LayerlensError(f"There is no run at {run}. Make one with `layerlens extract` or `layerlens import`.")
    manifest = read_json(run / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise LayerlensError(f"{run / MANIFEST} was not written by layerlens. Choose another folder.")
    require_known_version(manifest["version"], VERSION, run / MANIFEST)
    return manifest


class RunWriter:
    """Stages a trace beside the run's present one, which stays whole until `commit`."""

    def __init__(self, run: Path, command: str, overwrite: bool) -> None:
        self.run, self.command, self.overwrite = run, command, overwrite
        self.staging = run / ".staging"
        self.present = read_manifest(run) if (run / MANIFEST).exists() else None

    def begin(self, settings: dict[str, Any]) -> None:
        """Mark the run as unfinished. Unfinished work under other `settings` is only given up on request."""
        if (self.run / UNFINISHED).exists() and not self.present and any(self.run.glob("features/*/*")):
            self.require_same(read_json(self.run / UNFINISHED)["settings"], settings)
        write_json({"command": self.command, "settings": settings}, self.run / UNFINISHED)

    def require_same(self, present: dict[str, Any], wanted: dict[str, Any]) -> None:
        changed = [key for key in wanted if present.get(key) != wanted[key]]
        if changed and not self.overwrite:
            raise LayerlensError(
                f"{self.run} already holds a run with other {', '.join(changed)}. "
                "Choose another folder, or pass --overwrite to replace it."
            )

    def abandon(self) -> None:
        """The present trace no longer counts, so the run is unfinished until the next commit."""
        (self.run / MANIFEST).unlink(missing_ok=True)
        self.present = None

    def commit(self, manifest: dict[str, Any]) -> None:
        if not self.present or self.present["id"] != manifest["id"]:
            discard_derived(self.run)
        self.abandon()
        for pattern in TRACE_FILES:
            for old in self.run.glob(pattern):
                old.unlink()
            for new in self.staging.glob(pattern):
                target = self.run / new.relative_to(self.staging)
                target.parent.mkdir(exist_ok=True)
                new.replace(target)
        self.present = {"format": FORMAT, "version": VERSION, **manifest}
        write_json(self.present, self.run / MANIFEST)


@contextmanager
def exclusive(lock: Path, guarded: Path) -> Iterator[None]:
    """Refuse a second writer. The system frees the lock when its holder dies."""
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
    ours = (run / MANIFEST).exists() or (run / UNFINISHED).exists()
    if not ours and (taken := [path for pattern in RESERVED for path in run.glob(pattern)]):
        raise LayerlensError(f"{taken[0]} is in the way, and is not part of a run. Choose another folder.")
    with exclusive(run / LOCK, run):
        writer = RunWriter(run, command, overwrite)
        shutil.rmtree(writer.staging, ignore_errors=True)
        for half_written in run.glob("features/**/.shard-*.tmp"):
            half_written.unlink()
        try:
            yield writer
        finally:
            shutil.rmtree(writer.staging, ignore_errors=True)
            if (run / MANIFEST).exists():
                with suppress(OSError):
                    (run / UNFINISHED).unlink()
