"""The two ways that data reaches the backbone: files that layerlens reads, and a user's loaders."""

import io
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layerlens.analysis.seeding import seeded_order
from layerlens.data.batches import as_input, read_batches, without_unreadable
from layerlens.data.classes import relabel
from layerlens.data.corruptions import Corruption
from layerlens.data.images import Preprocessing, decode
from layerlens.data.loaders import Loader, as_batch, as_source, fingerprints_of
from layerlens.data.source import Source
from layerlens.data.splits import first_copies, limited
from layerlens.devices import to_device
from layerlens.errors import LayerlensError
from layerlens.extract.feature_store import FeatureStore
from layerlens.models.signature import Inputs, positional_names
from layerlens.progress import progress

THUMBNAILS, THUMBNAIL_SIDE = 128, 96


@dataclass(frozen=True)
class FileFeed:
    """Samples are known before the pass, so only those that the cache lacks are decoded."""

    name: str
    main: Source
    test: Source | None
    preprocessing: Preprocessing
    skipped: list[str]
    keywords = None

    @classmethod
    def of(
        cls,
        name: str,
        sources: tuple[Source, Source | None],
        preprocessing: Preprocessing,
        limit: int | None,
        skip_unreadable: bool,
        seed: int,
    ) -> "FileFeed":
        main, test, skipped = (
            limited(sources[0], limit, seed),
            sources[1] and limited(sources[1], limit, seed),
            list[str](),
        )
        if skip_unreadable:
            (main, test), skipped = without_unreadable(main, test)
        return cls(name, main, test, preprocessing, skipped)

    @property
    def columns(self) -> list[str] | None:
        return self.main.columns

    def example(self, count: int) -> Inputs:
        batch = next(read_batches(self.main.subset(slice(count)), self.preprocessing, count))
        return (as_input(batch, self.main, self.preprocessing),)

    def sources(self, store: FeatureStore) -> list[Source]:
        return [store.ranks.fingerprinted(source) for source in (self.main, self.test) if source is not None]

    def fill(
        self,
        source: Source,
        title: str,
        store: FeatureStore,
        batch_size: int,
        corruption: Corruption | None = None,
        seed: int = 0,
    ) -> None:
        """Cache this rank's share of what `store` lacks of `source`."""
        distinct = np.unique(first_copies(source))
        missing = distinct[~store.has(source.fingerprints[distinct])]
        if not len(missing):
            return
        todo = source.subset(missing[store.ranks.share(len(missing), batch_size)])
        with store.filling() as add, progress(title, len(todo), source.kind.replace("features", "samples")) as advance:
            for number, batch in enumerate(read_batches(todo, self.preprocessing, batch_size, corruption, seed)):
                rows = slice(number * batch_size, (number + 1) * batch_size)
                inputs = as_input(to_device(batch, store.device), source, self.preprocessing)
                add((inputs,), todo.fingerprints[rows], todo.ids[rows])
                advance(len(batch))


class LoaderFeed:
    """Samples are only known once they have been read, so `sources` makes the pass. `classes` name the labels."""

    columns = None

    def __init__(self, data: Any, test: Any, classes: Sequence[str] | None, regression: bool) -> None:
        self.name, self.skipped = type(getattr(data, "dataset", data)).__name__, list[str]()
        self.loaders = [Loader.of(loader) for loader in (data, test) if loader is not None]
        self.classes, self.regression = None if classes is None else list(map(str, classes)), regression
        if (first := next(iter(self.loaders[0].batches), None)) is None:
            raise LayerlensError("The data loader gives no batches.")
        self.first = as_batch(first)
        self.keywords = self.first.keywords

    def example(self, count: int) -> Inputs:
        """The loader's own first batch, whatever `count` is."""
        return tuple(tensor.detach().cpu() for tensor in self.first.inputs)

    def sources(self, store: FeatureStore) -> list[Source]:
        if not store.has(fingerprints_of(self.first.inputs)).all():
            batches = sum(loader.length or 0 for loader in self.loaders)
            store.reserve(batches * len(self.first.answers) * store.bytes_per_sample())
        sources, shared = [], self.loaders[0].classes
        for name, loader in zip(("the data loader", "the test loader"), self.loaders, strict=False):
            answers, fingerprints = self._pass(name, loader, store)
            source = as_source(
                name,
                loader.ids(0, len(answers)),
                answers,
                fingerprints,
                (loader.classes or shared) if shared else self.classes,
                self.regression,
            )
            if shared and self.classes and not self.regression:
                if len(self.classes) < len(shared):
                    raise LayerlensError(f"Got {len(self.classes)} `classes`, but the data loader has {len(shared)}.")
                source = replace(relabel(source, shared), classes=tuple(self.classes))
            sources.append(source)
        return sources

    def fill(self, *_: Any) -> None:
        """`sources` has cached every sample."""

    def _pass(self, name: str, loader: Loader, store: FeatureStore) -> tuple[np.ndarray, np.ndarray]:
        """The samples' answers and fingerprints, each as read by the rank that cached it."""
        entry, ranks = store.extractor.model.entry, store.ranks
        mine, seen = {}, 0
        with store.filling() as add, progress(name.capitalize(), loader.length, "batches") as advance:
            for number, batch in enumerate(map(as_batch, loader.batches)):
                if number % ranks.size == ranks.rank:
                    ids = loader.ids(seen, len(batch.answers))
                    names = batch.keywords or positional_names(entry.model, len(batch.inputs))
                    inputs = entry.signature.arrange(dict(zip(names, batch.inputs, strict=True)), ids)
                    mine[number] = batch.answers.copy(), fingerprints_of(inputs)
                    add(tuple(to_device(tensor, store.device) for tensor in inputs), mine[number][1], ids)
                seen += len(batch.answers)
                advance(1)
        if not seen:
            raise LayerlensError(f"{name.capitalize()} gives no batches.")
        batches = ChainMap(*ranks.gather(mine))
        answers, fingerprints = zip(*(batches[number] for number in sorted(batches)), strict=True)
        return np.concatenate(answers), np.concatenate(fingerprints)


def thumbnails(source: Source, seed: int) -> dict[str, bytes]:
    """Small PNGs of a seeded few of the images, by sample id."""
    picked = source.subset(np.sort(seeded_order(source.ids, seed, "thumbnails")[:THUMBNAILS]))
    encoded = {}
    for sample_id, record in zip(picked.ids, picked.records(), strict=True):
        image, file = decode(record, sample_id), io.BytesIO()
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        image.save(file, "PNG", compress_level=1, icc_profile=None)
        encoded[sample_id] = file.getvalue()
    return encoded
