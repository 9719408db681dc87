"""Fits each exit's head, and its Laplace posterior. The ranks take the exits in turn, and each fit is saved."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from layerlens.data.source import Source
from layerlens.data.splits import fit_and_select
from layerlens.devices import CPU
from layerlens.extract.feature_store import FeatureStore
from layerlens.extract.job import Job
from layerlens.extract.lineup import BAYESIAN, OWN_EXITS, Lineup
from layerlens.extract.teaching import LABELS, Teaching
from layerlens.files.access import Damaged
from layerlens.files.arrays import write_arrays
from layerlens.files.tensors import read_own_tensors
from layerlens.heads.features import ReadFeatures, examples_of, resident
from layerlens.heads.files import heads_file, load_heads, save_heads, save_whiteners
from layerlens.heads.laplace import MAX_CLASSES, LastLayer, fit_laplace
from layerlens.heads.lens import fit_lens
from layerlens.heads.modules import Head, LinearHead, Slots
from layerlens.heads.probes import PROBES
from layerlens.heads.strong_probe import fit_strong
from layerlens.heads.targets import Targets
from layerlens.heads.token_probe import fit_tokens
from layerlens.progress import progress
from layerlens.ranks import Ranks

# With no more samples than these, a head cannot learn the classes, and maps into the classifier instead.
FEW_PER_CLASS, MOST_FEW = 10, 10_000


@dataclass(frozen=True)
class Fitted:
    """One head per exit, as it is stored and as it `runs` on `device`.

    Each layer of the trace has a Laplace posterior, unless `no_laplace` says why not.
    """

    lineup: Lineup
    fit_to: str
    heads: list[Head]
    runs: list[Head]
    device: torch.device
    posteriors: list[LastLayer]
    no_laplace: str | None


@torch.no_grad()
def fit_exits(
    job: Job, lineup: Lineup, store: FeatureStore, train: Source, teaching: Teaching, fitted_on: str
) -> Fitted:
    """`fitted_on` is a hash of all that the heads depend on. Every rank must call this, at the same point."""
    ranks, file = store.ranks, heads_file(job.run, job.probe)
    # Bayesian heads are float64, which MPS lacks.
    device = CPU if job.probe == BAYESIAN else job.staged.device

    folder = store.folder / f"fits-{job.probe}-{fitted_on}"

    def write_head(at: int, path: Path) -> None:
        save_heads([fit_head(job, train, store, teaching, lineup.positions[at])], path, fitted_on)

    def write_posterior(at: int, path: Path) -> None:
        blocks = store.blocks(lineup.positions[at], train.fingerprints, device)
        write_arrays(path, vars(fit_laplace(runs[at], blocks)))

    heads = _stored_heads(file, fitted_on)
    if not ranks.agree(bool(heads)):
        heads = [load_heads(path)[0][0] for path in in_turns(ranks, folder, "heads", lineup.probes, write_head)]
        heads += map(job.tapped.own_head, lineup.positions[lineup.probes :])
        if ranks.leads:
            save_heads(heads, file, fitted_on)
    runs = [head.for_inference(device) for head in heads]

    posteriors, no_laplace = [], _why_no_laplace(job.probe, heads, train)
    if no_laplace is None:
        stored: list[dict[str, Tensor]] = list(
            map(read_own_tensors, in_turns(ranks, folder, "posteriors", lineup.layers, write_posterior))
        )
        posteriors = [LastLayer(each["whitener"].to(device), each["factor"]) for each in stored]
        if ranks.leads:
            save_whiteners([posterior.whitener for posterior in posteriors], job.run, job.probe)
    return Fitted(lineup, teaching.fit_to, heads, runs, device, posteriors, no_laplace)


def in_turns(ranks: Ranks, folder: Path, what: str, count: int, fit: Callable[[int, Path], None]) -> list[Path]:
    """Each exit's file, once `fit` has written those that are missing."""
    files = [folder / f"{what}-{at}.safetensors" for at in range(count)]
    mine = ranks.agree([at for at in range(count) if not files[at].exists()])[ranks.turns]
    with progress(f"Fitting {what}", len(mine), what) as advance:
        for at in mine:
            fit(at, files[at])
            advance(1)
    ranks.wait()
    return files


def _stored_heads(file: Path, fitted_on: str) -> list[Head]:
    with suppress(Damaged):
        heads, stored_on = load_heads(file)
        return heads if stored_on == fitted_on else []
    return []


def fit_head(job: Job, train: Source, store: FeatureStore, teaching: Teaching, position: int) -> Head:
    def reader(site: int) -> ReadFeatures:
        return lambda rows: store.read(site, train.fingerprints[rows])

    read, everything = reader(position), np.arange(len(train))
    if train.classes is None:
        # scikit-learn takes a second to import, and only regression needs it.
        from layerlens.heads.bayesian import fit_bayesian

        return fit_bayesian(read(everything).numpy(), train.labels)
    classes = len(train.classes)
    if teaching.fit_to == LABELS:
        present, labels = np.unique(train.labels, return_inverse=True)
        head = _fitted(job, train, read, Targets(labels, len(present)), position)
        # Together, the classes with no training sample get less probability than one sample would give them.
        return head.widened(present, classes, absent_logit=-np.log(len(train) * classes))

    last = len(job.tapped.sites) - 1
    classifier, read_final = job.tapped.own_head(last), reader(last)
    if len(train) <= min(FEW_PER_CLASS * classes, MOST_FEW) and position not in job.extractor.grids:
        return fit_lens(read(everything), read_final(everything), classifier)
    teacher = resident(lambda rows: classifier(read_final(rows)), len(train))
    head = _fitted(
        job, train, read, Targets(train.labels, classes, teacher, teaching.label_share, teaching.temperature), position
    )
    # It learnt answers that were softened by this much.
    softening = teaching.temperature ** (1 - teaching.label_share * train.labelled.mean())
    head.weight.mul_(softening)
    head.bias.mul_(softening)
    return head


def _fitted(job: Job, train: Source, read: ReadFeatures, targets: Targets, position: int) -> LinearHead:
    device, grid = job.staged.device, job.extractor.grids.get(position)
    head: LinearHead
    if isinstance(grid, Slots):
        head = fit_tokens(read, targets, grid, job.tapped.sites[position].layout.shape[1], device, job.seed)
    elif grid:
        head = fit_strong(read, targets, grid, job.tapped.plain_macs, device, job.seed)
    else:
        fit, select = examples_of(read, targets, fit_and_select(train, job.seed), device)
        head = PROBES[job.probe](fit, select, targets.classes, job.seed)
    return head.cpu()


def _why_no_laplace(probe: str, heads: Sequence[Head], train: Source) -> str | None:
    if train.classes is None:
        return "it is for classifiers"
    if probe == OWN_EXITS and not all(isinstance(head, LinearHead) for head in heads):
        return "it needs every exit to end in a torch.nn.Linear of its own"
    if len(train.classes) > MAX_CLASSES:
        return f"it is stored for at most {MAX_CLASSES:,} classes"
    return None if len(train) else "it needs the training samples, and the data had none of them"
