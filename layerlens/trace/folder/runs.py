"""A run folder's life: complete, unfinished or refused, and written by one process at a time."""

import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from layerlens.errors import LayerlensError
from layerlens.files.access import (
    Damaged,
    discard_half_written,
    read_document,
    read_json,
    read_parquet,
    write_document,
    write_json,
)
from layerlens.trace.folder.derived import discard_derived

FORMAT = "layerlens-trace"
VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"
SAMPLES = "samples.parquet"
LOCK = ".lock"
STAGING = ".staging"
TRACE_FILES = (
    SAMPLES,
    "predictions/part-[0-9]*.parquet",
    "logits/cal-[0-9]*.parquet",
    "logits/test-[0-9]*.parquet",
    "thumbnails.parquet",
    "laplace.safetensors",
)
RESERVED = (MANIFEST, "features", "heads", "corrupted", *TRACE_FILES)


def read_manifest(run: Path) -> dict[str, Any]:
    """Of a run that is complete. An earlier trace does not count while a command has work left there."""
    if (run / UNFINISHED).exists():
        command = read_json(run / UNFINISHED)["command"]
        raise LayerlensError(f"{run} is unfinished. Run the same `layerlens {command}` again to finish it.")
    return present_manifest(run)


def present_manifest(run: Path) -> dict[str, Any]:
    if not (run / MANIFEST).exists():
        raise LayerlensError(f"There is no run at {run}. Make one with `layerlens extract` or `layerlens import`.")
    return read_document(run / MANIFEST, FORMAT, VERSION)


def read_part(run: Path, manifest: dict[str, Any], name: str, columns: list[str] | None = None) -> pa.Table:
    """One of a run's Parquet files, other than the logits."""
    return read_parquet(run / name, columns, manifest.get("crcs", {}).get(name))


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
        if (self.run / UNFINISHED).exists() and not self.present and any(self.run.glob("features/*/*")):
            begun = read_json(self.run / UNFINISHED)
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

    def abandon(self) -> None:
        """The present trace no longer counts, so the run is unfinished until the next commit."""
        (self.run / MANIFEST).unlink(missing_ok=True)
        self.present = None

    def commit(self, staging: Path, manifest: dict[str, Any]) -> None:
        if not self.present or self.present["id"] != manifest["id"]:
            discard_derived(self.run)
        narrow = sorted(set(staging.rglob("*.parquet")) - set(staging.glob("logits/*")))
        crcs = {file.relative_to(staging).as_posix(): zlib.crc32(file.read_bytes()) for file in narrow}
        self.abandon()
        for pattern in TRACE_FILES:
            for old in self.run.glob(pattern):
                old.unlink()
            for new in staging.glob(pattern):
                target = self.run / new.relative_to(staging)
                target.parent.mkdir(exist_ok=True)
                new.replace(target)
        write_document(manifest | {"crcs": crcs}, self.run / MANIFEST, FORMAT, VERSION)
        self.present = present_manifest(self.run)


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
    was_unfinished = (run / UNFINISHED).exists()
    ours = was_unfinished or (run / MANIFEST).exists()
    if not ours and (taken := [path for pattern in RESERVED for path in run.glob(pattern)]):
        raise LayerlensError(f"{taken[0]} is in the way, and is not part of a run. Choose another folder.")
    with exclusive(run / LOCK, run):
        writer = RunWriter(run, command, overwrite)
        for name in (MANIFEST, UNFINISHED):
            discard_half_written(run, name)
        try:
            yield writer
        except LayerlensError:
            if not was_unfinished:
                _tidy_if_complete(run)
            raise
        _tidy_if_complete(run)


def _tidy_if_complete(run: Path) -> None:
    if (run / MANIFEST).exists():
        shutil.rmtree(run / STAGING, ignore_errors=True)
        (run / UNFINISHED).unlink(missing_ok=True)
