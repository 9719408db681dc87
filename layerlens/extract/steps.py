"""An extraction, step by step. What the run already has is reused, and only the rest is computed.

Every rank caches features, fits heads and writes logits for its share. The leader alone has a `writer`.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from layerlens.analysis.chance import is_at_chance
from layerlens.data.classes import relabel
from layerlens.data.corruptions import Corruption
from layerlens.data.source import Source
from layerlens.data.splits import limited
from layerlens.devices import CPU
from layerlens.extract import bookkeeping
from layerlens.extract.assembly import Assembler, what_is_kept
from layerlens.extract.feature_store import FeatureStore
from layerlens.extract.folds import folds_of, lacks_folds, write_folds
from layerlens.extract.head_fitting import fit_exits
from layerlens.extract.job import Job
from layerlens.extract.labelling import Classes, Labelling, borne_out, settle_classes
from layerlens.extract.lineup import OWN_EXITS, Lineup
from layerlens.extract.previews import with_previews
from layerlens.extract.selection import Selection
from layerlens.extract.teaching import BOTH, LABELS, Teaching, require_fittable
from layerlens.files.access import digest
from layerlens.heads.probes import STRONG
from layerlens.progress import note
from layerlens.ranks import Ranks
from layerlens.trace import BaseTrace, Trace
from layerlens.trace.folder.manifest import FOLDS, present_manifest
from layerlens.trace.folder.runs import RunWriter, discard_derived_run, writing_run
from layerlens.trace.persistence import staged_readings, write_parts

FIRST_SAMPLES, ORDER_SAMPLES = 256, 10_000


def run_steps(job: Job, ranks: Ranks, writer: RunWriter | None) -> None:
    store = FeatureStore(job.cache_folder, job.extractor, ranks)
    labelling = _labelling(job, job.feed.sources(store))
    samples = Selection.of(labelling.sources, job.adapter.checkpoint, job.seed)
    settings = bookkeeping.settings_of(job, samples)
    if job.folds is not None:
        folds_of(_labelled_training(samples), job.folds, job.seed)  # A mistake must not wait for the long pass.
    missing = _what_is_missing(job, writer, samples, settings) if writer else (False, [], False)
    outdated, corruptions, needs_folds = ranks.agree(missing)
    if not (outdated or corruptions or needs_folds):
        return

    teaching = Teaching.choose(job.fit_to, job.probe, samples.splits.train, has_classifier=bool(labelling.orders))
    samples = _fitting(job, samples, teaching)

    # 1. Cache the features: the one pass through the model.
    _reserve_disk(store, samples, corruptions)
    if _classifier_guesses(job, store, samples, labelling.orders) and teaching.fit_to == BOTH:
        teaching = Teaching(LABELS)
        samples = _fitting(job, samples, teaching)
    _cache_features(job, store, samples, corruptions)
    samples = _in_the_models_order(job, store, samples, labelling.orders)

    # 2. Fit a head at each exit that the model has none for.
    lineup = Lineup.of(job.tapped, job.probe, classifier=bool(labelling.orders))
    fitted = fit_exits(job, lineup, store, samples.splits.train, teaching, digest(settings, samples.hash))
    assembler = Assembler(job, samples, store, fitted)

    if outdated:
        # 3. Write the trace, beside the run's present one.
        trace = assembler.clean()
        staging = _write_shares(trace, writer, ranks)
        # 4. Time the exits, now that the other ranks are idle, and commit.
        if writer:
            bookkeeping.commit(job, writer, _previewed(job, trace, samples, staging), fitted, staging, settings)
            if isinstance(trace, Trace) and not Trace.open(job.run, present_manifest(job.run)).out_of_fold():
                discard_derived_run(job.run / FOLDS)
        ranks.wait()
    if needs_folds:
        write_folds(job, store, _labelled_training(samples), lineup.positions[: lineup.layers])
    for corruption in corruptions:
        _write_corrupted(assembler, corruption, ranks)


def _what_is_missing(
    job: Job, writer: RunWriter, samples: Selection, settings: dict[str, Any]
) -> tuple[bool, list[Corruption], bool]:
    """Whether the trace must be written, which corruptions it lacks, and whether it lacks its folds."""
    outdated, corruptions = bookkeeping.what_is_missing(job, writer, settings)
    kept = what_is_kept(job, samples)
    if writer.present and not outdated and kept != {key: writer.present["provenance"].get(key) for key in kept}:
        writer.require_replaceable()
        outdated, corruptions = True, job.corruptions
    return outdated, corruptions, bool(job.folds) if outdated else lacks_folds(job)


def _labelled_training(samples: Selection) -> Source:
    return samples.splits.train.subset(samples.splits.train.labelled)


def _previewed(job: Job, trace: BaseTrace, samples: Selection, staging: Path) -> BaseTrace:
    """Which samples deserve a picture is only known once their logits have been written."""
    if not job.previews or not isinstance(trace, Trace):
        return trace
    readings = staged_readings(trace, staging)
    return with_previews(replace(trace, known_readings=lambda split: readings.take(trace.rows(split))), samples.traced)


def _labelling(job: Job, sources: Sequence[Source]) -> Labelling:
    outputs = job.tapped.classes if job.classifier else 0
    if job.classes:
        labelling = settle_classes(sources, len(job.classes), [job.classes], required=True)
        return labelling if len(job.classes) == outputs else replace(labelling, orders=[])
    namings = [names for names in job.adapter.namings if len(names) == outputs]
    return settle_classes(sources, outputs, namings, required=job.tapped.has_exits)


def _fitting(job: Job, samples: Selection, teaching: Teaching) -> Selection:
    """Unlabelled samples can only train a head that is fitted to the model."""
    if job.probe == OWN_EXITS:
        return samples
    train = samples.splits.train
    train = train.subset(train.labelled) if teaching.fit_to == LABELS else train
    require_fittable(train, teaching)
    if job.probe == STRONG and teaching.fit_to != LABELS:
        train = job.feed.varied(train, samples.keys(), job.seed)
    return samples.trained_on(train)


def _in_the_models_order(job: Job, store: FeatureStore, samples: Selection, orders: Sequence[Classes]) -> Selection:
    if len(orders) < 2:
        return samples
    witnesses = _labelled(samples, ORDER_SAMPLES)
    return (
        samples.under(borne_out(orders, witnesses, _own_predictions(job, store, witnesses))) if witnesses else samples
    )


def _labelled(samples: Selection, count: int) -> Source:
    """A seeded few, from the training samples if those have labels."""
    source = samples.splits.train if samples.splits.train.labelled.any() else samples.splits.held_out
    return limited(source.subset(source.labelled), count, samples.seed)


def _reserve_disk(store: FeatureStore, samples: Selection, corruptions: Sequence[Corruption]) -> None:
    sources = (samples.splits.train, *samples.traced, *map(samples.tested, corruptions))
    store.reserve(store.missing_bytes(np.concatenate([source.fingerprints for source in sources])))


def _cache_features(job: Job, store: FeatureStore, samples: Selection, corruptions: Sequence[Corruption]) -> None:
    splits = samples.splits
    for title, source in (("Training", splits.train), ("Held-out", splits.held_out), ("Reserved", splits.reserve)):
        if source:
            job.feed.fill(source, f"{title} samples", store, job.batch_size)
    for corruption in corruptions:
        job.feed.fill(samples.tested(corruption), corruption.name, store, job.batch_size, corruption, job.seed)


def _classifier_guesses(job: Job, store: FeatureStore, samples: Selection, orders: Sequence[Classes]) -> bool:
    """Asked before the long pass, so that a mistake costs seconds."""
    if not orders or not (first := _labelled(samples, FIRST_SAMPLES)):
        return False
    job.feed.fill(first, "First samples", store, job.batch_size)
    prediction = _own_predictions(job, store, first)
    if guesses := all(is_at_chance(prediction, relabel(first, order).labels) for order in orders):
        note(
            f"WARNING: the model's own classifier is no better than guessing on its first {len(first):,} samples. "
            "Check the labels, the order of the classes (--classes) and the preprocessing (--image-size, --crop, "
            "--mean, --std). If it was never trained on these classes, pass --no-classifier. "
            "Extraction goes on, but `plan` will certify nothing."
        )
    return guesses


def _own_predictions(job: Job, store: FeatureStore, source: Source) -> np.ndarray:
    last = len(job.tapped.sites) - 1
    head = job.tapped.own_head(last)
    return store.apply(lambda features: head(features).argmax(dim=1), last, source.fingerprints, CPU)


def _write_shares(trace: BaseTrace, writer: RunWriter | None, ranks: Ranks) -> Path:
    """Each rank writes its own parts of the logits, into the staging folder that is returned."""
    staging = ranks.agree(writer.staging(trace.resume_key) if writer else Path())
    if isinstance(trace, Trace):
        write_parts(trace, staging, share=ranks.turns)
    ranks.wait()
    return staging


def _write_corrupted(assembler: Assembler, corruption: Corruption, ranks: Ranks) -> None:
    run = assembler.job.run
    trace = assembler.corrupted(Trace.open(run, present_manifest(run)), corruption)
    folder = run / "corrupted" / corruption.name
    with writing_run(folder, "extract", overwrite=True) if ranks.leads else nullcontext() as writer:
        if writer:
            writer.begin({})
        staging = _write_shares(trace, writer, ranks)
        if writer:
            writer.commit(staging, trace.stage(staging))
