"""`--folds`: the training samples, as seen by probes that were not fitted on them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from layerlens.analysis.parallel import spans
from layerlens.analysis.seeding import seeded_order
from layerlens.analysis.softmax import Readings, read_softmax
from layerlens.data.source import Source
from layerlens.data.splits import fit_and_select, units_in
from layerlens.errors import LayerlensError
from layerlens.extract.extractor import POOLED
from layerlens.extract.feature_store import POOLED_SAMPLES, FeatureStore
from layerlens.extract.head_fitting import in_turns
from layerlens.extract.job import Job
from layerlens.extract.previews import with_previews
from layerlens.extract.selection import sample_fields
from layerlens.files.arrays import read_arrays, write_arrays
from layerlens.heads.features import examples_of
from layerlens.heads.linear_probe import fit_linear
from layerlens.heads.modules import LinearHead
from layerlens.heads.targets import Targets
from layerlens.trace import Trace
from layerlens.trace.folder.derived import locked, publish
from layerlens.trace.folder.manifest import FOLDS, present_manifest

# From fingerprints to one tap's pooled features.
ReadPooled = Callable[[np.ndarray], Tensor]


def folds_of(train: Source, count: int, seed: int) -> np.ndarray:
    """Each sample's fold. A group, and the copies of a sample, lie in one."""
    if train.classes is None or not len(train):
        raise LayerlensError("--folds needs training samples that are labelled with classes, and there are none.")
    units = units_in(train)
    if not 2 <= count <= (units.max() + 1) // 2:
        raise LayerlensError(
            f"--folds must be at least 2, and at most half of the {units.max() + 1:,} labelled training "
            f"{'groups' if train.group else 'samples'}, but it is {count}."
        )
    _, firsts = np.unique(units, return_index=True)
    return (np.argsort(seeded_order(train.ids[firsts], seed, "folds")) % count)[units]


@torch.no_grad()
def fit_probe(read: ReadPooled, train: Source, device: torch.device, seed: int) -> LinearHead:
    """A linear probe of the labels. The run's own heads may have learnt from a classifier that knows every sample."""
    classes = len(train.classes or ())
    present, labels = np.unique(train.labels, return_inverse=True)
    targets, parts = Targets(labels, len(present)), fit_and_select(train, seed)
    fit, select = examples_of(lambda rows: read(train.fingerprints[rows]), targets, parts, device)
    probe = fit_linear(fit, select, len(present), seed).cpu()
    return probe.widened(present, classes, absent_logit=-np.log(len(train) * classes))


@torch.no_grad()
def _readings(job: Job, read: ReadPooled, train: Source, folds: np.ndarray) -> Readings:
    readings = Readings.empty(len(train))
    for fold in range(folds.max() + 1):
        probe = fit_probe(read, train.subset(folds != fold), job.staged.device, job.seed)
        own = np.flatnonzero(folds == fold)
        for rows in (own[span] for span in spans(len(own), POOLED_SAMPLES)):
            readings.assign(rows, read_softmax(probe(read(train.fingerprints[rows])).numpy(), train.labels[rows]))
    return readings


def write_folds(job: Job, store: FeatureStore, train: Source, positions: list[int]) -> None:
    """Write RUN/folds, for the labelled samples `train` at the sites of the layers. Every rank must call this."""
    assert job.folds
    folds, ranks = folds_of(train, job.folds, job.seed), store.ranks
    held_out = Trace.open(job.run, present_manifest(job.run))

    def write(at: int, path: Path) -> None:
        read = partial(store.caches[POOLED].read, positions[at])
        write_arrays(path, _readings(job, read, train, folds)._asdict())

    files = in_turns(ranks, store.folder / f"fits-{job.folds}-{held_out.id}", "probes", len(positions), write)
    if ranks.leads:
        layers = [Readings(**read_arrays(file)) for file in files]
        trace = _trace(job, train, Readings(*map(np.stack, zip(*layers, strict=True))), held_out)
        (with_previews(trace, [train]) if job.previews else trace).save(job.run / FOLDS, overwrite=True)
        with locked(job.run):
            publish(job.run / "tables", {}, outdated=["samples.parquet", "suspects.parquet"])
    ranks.wait()


def _trace(job: Job, train: Source, readings: Readings, held_out: Trace) -> Trace:
    return Trace(
        **sample_fields([train], job.kept),
        split=np.full(len(train), "test"),
        labels=train.labels,
        classes=held_out.classes,
        layers=held_out.layers,
        costs=held_out.costs,
        blocks=(),
        raw=False,
        known_readings=lambda split: readings.take(np.arange(len(train) if split == "test" else 0)),
        provenance=held_out.provenance
        | {"clean_trace": held_out.id, "folds": job.folds, "probe": "linear", "last_layer": "probe"},
    )


def lacks_folds(job: Job) -> bool:
    """Whether the run's present trace is without the folds that the job asks for."""
    if not job.folds:
        return False
    present = Trace.open(job.run, present_manifest(job.run)).out_of_fold()
    return present is None or present.provenance["folds"] != job.folds
