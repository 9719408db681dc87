"""The leader's care of the run folder: claiming it, seeing what it lacks, committing to it and tidying it."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from layerlens.analysis.costs import Costs
from layerlens.data.corruptions import Corruption
from layerlens.devices import halved, to_device
from layerlens.extract.head_fitting import Fitted
from layerlens.extract.job import Job
from layerlens.extract.selection import Selection
from layerlens.files.access import Damaged, discard_half_written, read_json
from layerlens.models.description import Description, description_file
from layerlens.models.exits import Exit
from layerlens.models.reference import Reference
from layerlens.models.timing import time_exits
from layerlens.planning.times import write_times
from layerlens.trace import BaseTrace, Trace
from layerlens.trace.folder.runs import RunWriter

# These may change without --overwrite: the features are reused, and each probe's heads stay in the run.
FREE_SETTINGS = ("probe", "fit_to", "classifier")


def claim(job: Job, writer: RunWriter) -> None:
    """Mark the run as unfinished, unless it is another model's."""
    if writer.present:
        writer.require_same(writer.present["settings"], job.feature_settings)
    writer.begin(job.feature_settings)
    entry, sites = job.tapped.entry, job.tapped.sites
    if job.reference_file.exists() and not Reference.read(job.reference_file).is_reproduced_by(entry, sites):
        writer.require_same({}, {"model code": "changed"})
        writer.abandon()
        writer.staging(None)
        shutil.rmtree(job.cache_folder, ignore_errors=True)
        for stale in set(job.run.glob("heads/*.safetensors")) - {job.reference_file}:
            stale.unlink()
        # It goes last, so that an interrupted clean-up is done again.
        job.reference_file.unlink()
    if not job.reference_file.exists():
        Reference.of(entry, sites, job.staged.example).write(job.reference_file)


def settings_of(job: Job, samples: Selection) -> dict[str, Any]:
    return job.feature_settings | {
        "seed": job.seed,
        "data": samples.hash,
        "probe": job.probe,
        "fit_to": job.fit_to,
        "classifier": job.classifier,
    }


def what_is_missing(job: Job, writer: RunWriter, settings: dict[str, Any]) -> tuple[bool, list[Corruption]]:
    """Whether the trace must be written, and which corruptions it lacks."""
    if not writer.present:
        return True, job.corruptions
    writer.require_same(
        writer.present["settings"], {key: settings[key] for key in settings if key not in FREE_SETTINGS}
    )
    if writer.present["settings"] != settings:
        writer.require_replaceable()
        return True, job.corruptions
    if writer.overwrite or (writer.present["task"] == Trace.TASK and _described_trace(job.run) != writer.present["id"]):
        return True, job.corruptions
    present = Trace.open(job.run, writer.present).corrupted() if job.corruptions else {}
    return False, [corruption for corruption in job.corruptions if corruption.name not in present]


def _described_trace(run: Path) -> str | None:
    with suppress(Damaged):
        return read_json(description_file(run)).get("trace")
    return None


def commit(
    job: Job, writer: RunWriter, trace: BaseTrace, fitted: Fitted, staging: Path, settings: dict[str, Any]
) -> None:
    batched = _measured_times(job, fitted, job.batch_size)
    manifest = replace(trace, times=batched.costs if batched else None).stage(staging)
    if isinstance(trace, Trace):
        description = Description(
            origin=job.adapter.origin,
            weights=trace.provenance["weights"],
            signature=job.staged.signature,
            preprocessing=job.feed.preprocessing,
            tokenizing=job.feed.tokenizing,
            columns=job.feed.columns,
            precision=job.precision,
            activation_bytes=job.tapped.activation_bytes,
            sites=fitted.lineup.sites,
            layers=fitted.lineup.layers,
            classes=trace.classes,
            probe=job.probe,
            heads=trace.provenance["heads"],
            reference=job.reference_file.name,
            why_whole=job.staged.why_whole,
            trace=manifest["id"],
        )
        description.write(job.run)
        if batched and (single := _measured_times(job, fitted, 1)):
            write_times(job.run, manifest["id"], batched.batch_size, single.costs)
    writer.commit(staging, manifest | {"settings": settings})


class _Timing(NamedTuple):
    costs: Costs
    batch_size: int


def _measured_times(job: Job, fitted: Fitted, batch_size: int) -> _Timing | None:
    device, lineup = job.staged.device, fitted.lineup
    if job.staged.why_whole or fitted.device != device:
        return None
    taps = [job.tapped.taps[position] for position in lineup.to_the_end]
    exits = [Exit(site, head, device) for site, head in zip(lineup.sites, fitted.heads, strict=True)]
    example = job.feed.example(batch_size)
    count = len(example[0]) if batch_size > 1 else 1
    while True:
        try:
            inputs = tuple(to_device(tensor[:count], device) for tensor in example)
            return _Timing(lineup.costs(*time_exits(job.staged, taps, exits, inputs), "seconds"), count)
        except RuntimeError as error:
            count = halved(count, error)


def tidy(job: Job) -> None:
    """Discard the caches of other models, and what interrupted jobs left behind."""
    for other in set(job.run.glob("heads/check-*.safetensors")) - {job.reference_file}:
        shutil.rmtree(job.run / "features" / other.stem.removeprefix("check-"), ignore_errors=True)
        other.unlink()
    for unfinished in job.cache_folder.glob("fits-*"):
        shutil.rmtree(unfinished)
    for folder in (job.run / "heads", job.cache_folder, *job.cache_folder.glob("*/")):
        discard_half_written(folder, "*")
