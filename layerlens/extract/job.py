"""One extraction into one run folder: what is already there is reused, and the rest is computed.

Every rank caches features, fits heads and writes logits for its share. The leader alone holds the run and commits.
"""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from layerlens.data.corruptions import Corruption
from layerlens.devices import describe
from layerlens.extract.assembly import Assembler
from layerlens.extract.extractor import Extractor
from layerlens.extract.feeds import FileFeed, LoaderFeed
from layerlens.extract.fits import Fits, discard_unfinished_fits
from layerlens.extract.fitting import OWN_EXITS, require_fittable
from layerlens.extract.selection import Selection
from layerlens.extract.store import FeatureStore
from layerlens.files.access import digest, discard_half_written
from layerlens.files.weights import weights_hash
from layerlens.models.loading import Model
from layerlens.ranks import Ranks
from layerlens.trace import BaseTrace, Trace
from layerlens.trace.folder.runs import RunWriter, present_manifest, writing_run
from layerlens.trace.persistence import write_parts


@dataclass
class Job:
    """`about` is what the caller knows for the provenance."""

    model: Model
    feed: FileFeed | LoaderFeed
    extractor: Extractor
    run: Path
    probe: str
    precision: str
    batch_size: int
    seed: int
    about: dict[str, Any]

    def finish(self, writer: RunWriter | None, ranks: Ranks, corruptions: Sequence[Corruption]) -> None:
        if writer:
            self._claim(writer)
        ranks.wait()
        store = FeatureStore(self.run / "features" / self._cache_name, self.extractor, ranks)
        sources = [source for source in self.feed.sources(store) if source is not None]
        samples = Selection.of(sources, self.model, self.extractor.tapped, self.seed)
        if self.probe != OWN_EXITS:
            require_fittable(samples.splits.train)
        settings = self._feature_settings | {"seed": self.seed, "data": samples.hash}
        outdated, corruptions = ranks.agree(self._to_do(writer, settings, corruptions) if writer else (False, []))
        if isinstance(self.feed, FileFeed) and (outdated or corruptions):
            self._fill(self.feed, store, samples, corruptions)
        if outdated or corruptions:
            fitted_on = digest(self._feature_settings, samples.hash, self.seed)
            assembler = Assembler(
                samples, Fits(self.run, self.probe, samples.splits.train, store, self.seed, fitted_on)
            )
            if outdated:
                self._write_clean(assembler, writer, ranks, settings | {"probe": self.probe})
            for corruption in corruptions:
                self._write_corrupted(assembler, corruption, ranks)
        if writer:
            self._tidy()

    def _write_clean(
        self, assembler: Assembler, writer: RunWriter | None, ranks: Ranks, settings: dict[str, Any]
    ) -> None:
        trace, fits = assembler.clean(self._provenance(assembler.samples)), assembler.fits
        staging = _write_shares(trace, writer, ranks)
        if writer:
            # Timed only now, when the other ranks are idle.
            if fits.device == self.extractor.device:
                trace = replace(trace, times=self.extractor.time(self.feed.example(self.batch_size), fits.heads))
            writer.commit(staging, trace.stage(staging) | {"settings": settings})
        ranks.wait()

    def _write_corrupted(self, assembler: Assembler, corruption: Corruption, ranks: Ranks) -> None:
        clean, run = Trace.open(self.run, present_manifest(self.run)), self.run / "corrupted" / corruption.name
        trace = replace(assembler.corrupted(clean, corruption), times=clean.times)
        with writing_run(run, "extract", overwrite=True) if ranks.leads else nullcontext() as writer:
            if writer:
                writer.begin({})
            staging = _write_shares(trace, writer, ranks)
            if writer:
                writer.commit(staging, trace.stage(staging))

    @cached_property
    def _feature_settings(self) -> dict[str, Any]:
        """All that the features of a given sample depend on."""
        return {
            "weights": weights_hash(self.extractor.tapped.entry.model),
            "taps": digest([asdict(tap) for tap in self.extractor.tapped.taps]),
            "preprocessing": digest(asdict(self.model.preprocessing)),
            "precision": self.precision,
        }

    @property
    def _cache_name(self) -> str:
        return digest(self._feature_settings)

    def _claim(self, writer: RunWriter) -> None:
        if writer.present:
            writer.require_same(writer.present["settings"], self._feature_settings)
        writer.begin(self._feature_settings)
        check = self.run / "heads" / f"check-{self._cache_name}.safetensors"
        if not self.extractor.reproduces(check):
            writer.require_same({}, {"model code": "changed"})
            writer.abandon()
            writer.staging(None)
            shutil.rmtree(self.run / "features" / self._cache_name, ignore_errors=True)
            # The check goes last, so that an interrupted clean-up is done again.
            for stale in sorted(self.run.glob("heads/*.safetensors"), key=check.__eq__):
                stale.unlink()
            self.extractor.reproduces(check)

    def _to_do(
        self, writer: RunWriter, settings: dict[str, Any], corruptions: Sequence[Corruption]
    ) -> tuple[bool, list[Corruption]]:
        """Whether the trace must be written, and which corruptions it lacks."""
        if writer.present:
            # The probe may change freely: each probe's heads stay in the run, so nothing is lost.
            writer.require_same(writer.present["settings"], settings)
        if writer.overwrite or not writer.present or writer.present["settings"] != settings | {"probe": self.probe}:
            return True, list(corruptions)
        present = Trace.open(self.run, writer.present).corrupted() if corruptions else {}
        return False, [corruption for corruption in corruptions if corruption.name not in present]

    def _fill(self, feed: FileFeed, store: FeatureStore, samples: Selection, corruptions: Sequence[Corruption]) -> None:
        clean = {
            "Training": samples.splits.train,
            "Held-out": samples.splits.held_out,
            "Reserved": samples.splits.reserve,
        }
        passes: list[Any] = [(source, f"{name} samples", None) for name, source in clean.items() if source]
        passes += [(samples.tested(corruption), corruption.name, corruption) for corruption in corruptions]
        store.reserve(store.missing_bytes(np.concatenate([source.fingerprints for source, _, _ in passes])))
        for source, title, corruption in passes:
            feed.fill(source, title, store, self.batch_size, corruption, self.seed)

    def _provenance(self, samples: Selection) -> dict[str, Any]:
        checkpoint, tapped, held_out = self.model.checkpoint, self.extractor.tapped, samples.splits.held_out
        return {
            "model": Path(self.model.name).name,
            "source": self.model.source,
            "weights": self._feature_settings["weights"],
            "taps": None if self.probe == OWN_EXITS else tapped.names,
            "shapes": [layout.shape for layout in tapped.layouts],
            "preprocessing": asdict(self.model.preprocessing) if held_out.kind == "images" else None,
            "columns": held_out.columns,
            "precision": self.precision,
            "train_samples": len(samples.splits.train),
            "seed": self.seed,
            "device": describe(self.extractor.device),
            "batch_size": self.batch_size,
            "why_uncut": self.extractor.backbone.why_whole,
            **self.about,
            **({"training": checkpoint.settings, "history": checkpoint.history} if checkpoint else {}),
        }

    def _tidy(self) -> None:
        """Discard the caches of other models, and what interrupted jobs left behind."""
        for check in self.run.glob("heads/check-*.safetensors"):
            if (name := check.stem.removeprefix("check-")) != self._cache_name:
                shutil.rmtree(self.run / "features" / name, ignore_errors=True)
                check.unlink()
        discard_unfinished_fits(cache := self.run / "features" / self._cache_name)
        for folder in (self.run / "heads", cache, *cache.glob("*/")):
            discard_half_written(folder, "*")


def _write_shares(trace: BaseTrace, writer: RunWriter | None, ranks: Ranks) -> Path:
    """Each rank writes its own parts of the logits, into the staging folder that is returned."""
    staging = ranks.agree(writer.staging(trace.resume_key) if writer else Path())
    if isinstance(trace, Trace):
        write_parts(trace, staging, share=ranks.turns)
    ranks.wait()
    return staging
