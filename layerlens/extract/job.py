"""One extraction into one run folder: what is already there is reused, and the rest is computed."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from layerlens.data.corruptions import Corruption
from layerlens.data.splits import split, split_around
from layerlens.errors import LayerlensError, NotApplicable
from layerlens.extract.assembly import HeldOut, classification_trace, regression_trace
from layerlens.extract.extractor import Extractor
from layerlens.extract.feeds import FileFeed, LoaderFeed, thumbnails
from layerlens.extract.fitting import fit_heads, fit_posteriors, require_fittable
from layerlens.extract.labelling import exits_are_raw, settle_classes
from layerlens.extract.store import FeatureStore
from layerlens.networks.devices import describe
from layerlens.networks.exits import for_inference
from layerlens.networks.heads import heads_file, load_heads, save_heads, save_whiteners
from layerlens.networks.loading import Model
from layerlens.networks.tapped import TappedModel
from layerlens.networks.weights import weights_hash
from layerlens.store.files import digest
from layerlens.store.runs import RunWriter
from layerlens.trace import RegressionTrace, Trace, load
from layerlens.training.laplace import LastLayer

OWN_EXITS, BAYESIAN = "own", "bayesian"


@dataclass
class Job:
    """`probe` is a kind of probe, or `own` for a model's own exits, or `bayesian` for regression."""

    model: Model
    feed: FileFeed | LoaderFeed
    extractor: Extractor
    writer: RunWriter
    probe: str
    precision: str
    batch_size: int
    seed: int
    data_name: str

    def run(self, corruptions: Sequence[Corruption]) -> Trace | RegressionTrace:
        present = self.writer.present["settings"] if self.writer.present else None
        if present is not None:
            self.writer.require_same(present, self._feature_settings)
        self.writer.begin(self._feature_settings)
        self._open_cache()
        self._choose_samples()
        settings = self._feature_settings | {"seed": self.seed, "data": self._data_hash}
        if present is not None:
            # The probe may change freely: each probe's heads stay in the run, so nothing is lost.
            self.writer.require_same(present, settings)
        if present != settings | {"probe": self.probe} or self._cache_was_reset:
            trace = self._trace(self._fill_cache())
            trace.commit(self.writer, trace.stage(self.writer) | {"settings": settings | {"probe": self.probe}})
            self._discard_leftovers()
        clean = load(self.writer.run)
        for corruption in corruptions:
            if isinstance(clean, Trace) and corruption.name not in clean.corrupted():
                self._corrupt(clean, corruption)
        return load(self.writer.run) if corruptions else clean

    @cached_property
    def _feature_settings(self) -> dict[str, Any]:
        """All that the features of a given sample depend on."""
        return {
            "weights": weights_hash(self.extractor.tapped.entry.model),
            "taps": digest([asdict(tap) for tap in self.extractor.tapped.taps]),
            "preprocessing": digest(asdict(self.model.preprocessing)),
            "precision": self.precision,
        }

    def _open_cache(self) -> None:
        folder = self.writer.run / "features" / digest(self._feature_settings)
        self._cache_was_reset = not self.extractor.filled(folder)
        if self._cache_was_reset:
            self.writer.require_same({}, {"model code": "changed"})
            shutil.rmtree(folder)
            self.extractor.filled(folder)
        self.store = FeatureStore(folder, self.extractor)

    def _choose_samples(self) -> None:
        tapped, checkpoint = self.extractor.tapped, self.model.checkpoint
        self._raw = self.probe != OWN_EXITS or exits_are_raw(tapped.outputs)
        sources = [source for source in self.feed.sources(self.store) if source is not None]
        (main, *test), self._own_classes = settle_classes(sources, tapped, self.model.namings)
        if checkpoint:
            self.splits = split_around(main, test[0] if test else None, checkpoint.trained, checkpoint.reserved)
        else:
            self.splits = split(main, test[0] if test else None, self.seed)
        if self.probe != OWN_EXITS:
            require_fittable(self.splits.train)
        self.samples = HeldOut.of(self.splits, self.seed)
        train = self.splits.train
        held_out = (self.samples.keys, self.samples.answers, self.samples.ids.tolist())
        self._data_hash = digest(train.fingerprints, train.labels, train.classes, *held_out)

    def _fill_cache(self) -> HeldOut:
        if isinstance(self.feed, FileFeed):
            parts = {
                "Training": self.splits.train,
                "Held-out": self.splits.held_out,
                "Reserved": self.splits.reserve,
            }
            keys = np.concatenate([self.splits.train.fingerprints, self.samples.keys])
            self.store.reserve(self.store.missing_bytes(keys))
            for name, source in parts.items():
                if source:
                    self.feed.fill(source, f"{name} samples", self.store, self.batch_size)
        return self.samples

    @cached_property
    def _heads(self) -> list[nn.Module]:
        path, device = heads_file(self.writer.run, self.probe), self.extractor.device
        fitted_on = digest(self._feature_settings, self._data_hash, self.seed)
        if path.exists() and not self._cache_was_reset and (stored := load_heads(path))[1] == fitted_on:
            return [head if self.probe == BAYESIAN else head.to(device) for head in stored[0]]
        tapped = self.extractor.tapped
        if self.probe == OWN_EXITS:
            heads = tapped.own_heads()
        else:
            heads = fit_heads(self.probe, self.splits.train, self.store, self.seed)
        save_heads(heads, path, fitted_on)
        return heads

    @cached_property
    def _fast_heads(self) -> list[nn.Module]:
        return [for_inference(head) for head in self._heads]

    @cached_property
    def _last_layers(self) -> tuple[list[LastLayer], dict[str, str]]:
        try:
            last_layers = fit_posteriors(self._fast_heads, self.splits.train, self.store)
        except NotApplicable as reason:
            return [], {"no_laplace": str(reason)}
        save_whiteners([layer.whitener for layer in last_layers], self.writer.run, self.probe)
        return last_layers, {}

    def _trace(self, samples: HeldOut) -> Trace | RegressionTrace:
        tapped, device, heads = self.extractor.tapped, self.extractor.device, self._heads
        on_device = heads if self.probe != BAYESIAN or device.type == "cpu" else [nn.Identity()] * len(heads)
        fields: dict[str, Any] = {
            "layers": tapped.names,
            "costs": tapped.costs(heads),
            "times": self.extractor.time(self.feed.example(self.batch_size), on_device),
            "provenance": self._provenance(),
        }
        held_out = self.splits.held_out
        if self.probe == BAYESIAN:
            is_number = held_out.kind == "features" and tapped.example[0].shape[1] == 1
            x = np.concatenate(list(held_out.records())) if is_number else None
            return regression_trace(samples, self.store, heads, x=x, **fields)
        if held_out.kind == "images":
            tested = held_out.subset(samples.split[: len(held_out)] == "test")
            fields["thumbnails"] = partial(thumbnails, tested, self.seed)
        fields["provenance"] |= self._last_layers[1]
        return self._classification_trace(samples, **fields)

    def _classification_trace(self, samples: HeldOut, **fields: Any) -> Trace:
        has_baseline = self._own_classes and self.extractor.classifies
        parts = (self.store, self._fast_heads, self._last_layers[0], has_baseline, self.extractor.device)
        return classification_trace(samples, *parts, classes=self.splits.held_out.classes, raw=self._raw, **fields)

    def _provenance(self) -> dict[str, Any]:
        checkpoint = self.model.checkpoint
        return {
            "model": Path(self.model.name).name,
            "source": self.model.source,
            "weights": self._feature_settings["weights"],
            "probe": self.probe,
            "heads": weights_hash(nn.ModuleList(self._heads)),
            "taps": None if self.probe == OWN_EXITS else self.extractor.tapped.names,
            "preprocessing": asdict(self.model.preprocessing) if self.splits.held_out.kind == "images" else None,
            "shapes": [layout.shape for layout in self.extractor.tapped.layouts],
            "columns": self.splits.held_out.columns,
            "precision": self.precision,
            "data": self.data_name,
            "train_samples": len(self.splits.train),
            "seed": self.seed,
            "device": describe(self.extractor.device),
            "batch_size": self.batch_size,
            "why_uncut": self.extractor.backbone.why_whole,
            **({"training": checkpoint.settings, "history": checkpoint.history} if checkpoint else {}),
        }

    def _corrupt(self, clean: Trace, corruption: Corruption) -> None:
        """The corrupted trace keeps the clean `cal` samples, so whatever is fitted on it is the clean run's."""
        assert isinstance(self.feed, FileFeed)
        samples, tested = self._fill_cache(), np.flatnonzero(self.samples.split == "test")
        source, keys = self.splits.held_out.subset(tested), samples.keys.copy()
        keys[tested] = self.feed.fill(source, corruption.name, self.store, self.batch_size, corruption, self.seed)
        provenance = clean.provenance | {"corruption": asdict(corruption), "clean_trace": clean.id}
        fields = {
            "layers": clean.layers,
            "costs": clean.costs,
            "times": clean.times,
            "provenance": provenance,
        }
        trace = self._classification_trace(replace(samples, keys=keys), **fields)
        trace.save(self.writer.run / "corrupted" / corruption.name, overwrite=True)

    def _discard_leftovers(self) -> None:
        """Features of a model that this run no longer holds."""
        for check in self.writer.run.glob("features/*/check.safetensors"):
            if check.parent != self.store.folder:
                shutil.rmtree(check.parent)


def choose_probe(probe: str | None, tapped: TappedModel, regression: bool) -> str:
    has_exits = tapped.has_exits
    if regression and has_exits and not all(tap.before for tap in tapped.taps):
        raise LayerlensError("Not every exit ends in a torch.nn.Linear, so name the exits' features with --taps.")
    if probe and regression:
        raise LayerlensError("Regression always uses Bayesian linear heads. Drop --probe.")
    if probe and has_exits:
        raise LayerlensError("This model has exits of its own. Drop --probe, or name modules to probe with --taps.")
    return BAYESIAN if regression else OWN_EXITS if has_exits else probe or "linear"
