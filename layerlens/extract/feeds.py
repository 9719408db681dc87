"""The ways that data reaches the model: files that layerlens reads, and a user's loaders."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from layerlens.analysis.parallel import spans
from layerlens.data.batches import as_input, read_batches
from layerlens.data.classes import relabel
from layerlens.data.corruptions import Corruption
from layerlens.data.images import Preprocessing
from layerlens.data.loaders import Loader, as_batch, as_source, fingerprints_of
from layerlens.data.source import Source
from layerlens.data.splits import first_copies
from layerlens.data.tokens import Tokenizing
from layerlens.data.variations import with_excerpts, with_views
from layerlens.devices import CPU, to_device
from layerlens.errors import LayerlensError
from layerlens.extract.feature_store import FeatureStore
from layerlens.models.signature import Inputs, positional_names
from layerlens.progress import note, progress
from layerlens.ranks import Ranks


class Feed(ABC):
    """`keywords` names the inputs, if they go by name. `lengths` has each sequence's tokens, by its fingerprint."""

    keywords: tuple[str, ...] | None = None
    columns: list[str] | None = None
    preprocessing: Preprocessing | None = None
    tokenizing: Tokenizing | None = None
    truncated = 0

    def __init__(self, name: str, is_one_source: bool) -> None:
        self.name, self.is_one_source = name, is_one_source
        self.skipped: list[str] = []
        self.lengths: dict[int, int] = {}

    @property
    def settings(self) -> Any:
        """All that decides which tensors a sample becomes."""
        return [asdict(each) for each in (self.preprocessing, self.tokenizing) if each]

    @property
    def usual_length(self) -> int | None:
        """A count of tokens that few samples pass, if that is known before the pass."""
        return None

    def varied(self, train: Source, held_out: np.ndarray, seed: int) -> Source:
        """`train`, with any unlabelled samples that can be made from it. None has a `held_out` fingerprint."""
        return train

    @abstractmethod
    def example(self, count: int) -> Inputs: ...

    @abstractmethod
    def sources(self, store: FeatureStore) -> list[Source]:
        """The main source and the held-out one, if there is one, with their fingerprints."""

    @abstractmethod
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


class FileFeed(Feed):
    """Images or features. Samples are known before the pass, so only those that the cache lacks are decoded."""

    def __init__(self, name: str, sources: Sequence[Source], preprocessing: Preprocessing | None) -> None:
        super().__init__(name, len(sources) == 1)
        self.given, self.preprocessing, self.columns = sources, preprocessing, sources[0].columns

    def example(self, count: int) -> Inputs:
        return next(self._batches(self.given[0].subset(slice(count)), count, CPU, None, 0))

    def sources(self, store: FeatureStore) -> list[Source]:
        return [store.ranks.fingerprinted(source) for source in self.given]

    def varied(self, train: Source, held_out: np.ndarray, seed: int) -> Source:
        return with_views(train, seed) if train.kind == "images" else train

    def fill(
        self,
        source: Source,
        title: str,
        store: FeatureStore,
        batch_size: int,
        corruption: Corruption | None = None,
        seed: int = 0,
    ) -> None:
        distinct = np.unique(first_copies(source))
        missing = distinct[~store.has(source.fingerprints[distinct])]
        if not len(missing):
            return
        todo = self._share(source.subset(missing), store.ranks, batch_size)
        with (
            store.filling() as add,
            progress(title, len(todo), "images" if self.preprocessing else "samples") as advance,
        ):
            batches = self._batches(todo, batch_size, store.device, corruption, seed)
            for rows, inputs in zip(spans(len(todo), batch_size), batches, strict=True):
                add(inputs, todo.fingerprints[rows], todo.ids[rows])
                advance(len(inputs[0]))

    def _share(self, source: Source, ranks: Ranks, batch_size: int) -> Source:
        return source.subset(ranks.share(len(source), batch_size))

    def _batches(
        self, source: Source, batch_size: int, device: torch.device, corruption: Corruption | None, seed: int
    ) -> Iterator[Inputs]:
        preprocessing = self.preprocessing or Preprocessing()
        for batch in read_batches(source, preprocessing, batch_size, corruption, seed):
            yield (as_input(to_device(batch, device), source, preprocessing),)


class TextFeed(FileFeed):
    """Texts of like length share a batch, so that little is spent on padding."""

    tokenizing: Tokenizing

    def __init__(self, name: str, sources: Sequence[Source], tokenizing: Tokenizing) -> None:
        super().__init__(name, sources, None)
        self.tokenizing, self.keywords = tokenizing, tokenizing.names
        self.truncated = sum(map(self._measure, sources))
        if self.truncated:
            note(tokenizing.truncation_notice(self.truncated, sum(map(len, sources))))

    @property
    def usual_length(self) -> int:
        return int(np.quantile(list(self.lengths.values()), 0.95))

    def example(self, count: int) -> Inputs:
        """Of about the mean length, since costs are measured on it."""
        lengths = self._lengths_of(self.given[0])
        nearest = np.argsort(np.abs(lengths - lengths.mean()), kind="stable")[:count]
        return next(self._batches(self.given[0].subset(nearest), count, CPU, None, 0))

    def varied(self, train: Source, held_out: np.ndarray, seed: int) -> Source:
        more = with_excerpts(train, held_out, seed)
        self._measure(more.subset(slice(len(train), None)))
        return more

    def _measure(self, source: Source) -> int:
        """Notes the texts' lengths, and returns how many are cut short."""
        lengths, truncated = self.tokenizing.count(source)
        self.lengths.update(zip(source.fingerprints.tolist(), lengths.tolist(), strict=True))
        return truncated

    def _lengths_of(self, source: Source) -> np.ndarray:
        return np.array([self.lengths[key] for key in source.fingerprints.tolist()])

    def _share(self, source: Source, ranks: Ranks, batch_size: int) -> Source:
        """The longest come first, so that a lack of memory shows at once. The ranks take batches in turn."""
        order = np.argsort(-self._lengths_of(source), kind="stable")
        return source.subset(order[np.arange(len(order)) // batch_size % ranks.size == ranks.rank])

    def _batches(
        self, source: Source, batch_size: int, device: torch.device, corruption: Corruption | None, seed: int
    ) -> Iterator[Inputs]:
        for batch in self.tokenizing.batches(source, batch_size):
            yield tuple(to_device(tensor, device) for tensor in batch.values())


class LoaderFeed(Feed):
    """Samples are only known once they have been read, so `sources` makes the pass. `classes` name the labels."""

    def __init__(self, data: Any, test: Any, classes: Sequence[str] | None, regression: bool) -> None:
        super().__init__(type(getattr(data, "dataset", data)).__name__, test is None)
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
        keep = store.extractor.model.signature.real_tokens(self.first.inputs)
        if not store.has(fingerprints_of(self.first.inputs, keep)).all():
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

    def fill(self, *_: Any, **__: Any) -> None:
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
                    keys = fingerprints_of(inputs, entry.signature.real_tokens(inputs))
                    mine[number] = batch.answers.copy(), keys, entry.signature.lengths(inputs)
                    add(tuple(to_device(tensor, store.device) for tensor in inputs), keys, ids)
                seen += len(batch.answers)
                advance(1)
        if not seen:
            raise LayerlensError(f"{name.capitalize()} gives no batches.")
        batches = ChainMap(*ranks.gather(mine))
        columns = zip(*(batches[number] for number in sorted(batches)), strict=True)
        answers, fingerprints, lengths = map(np.concatenate, columns)
        self.lengths.update(zip(fingerprints.tolist(), lengths.tolist(), strict=True))
        return answers, fingerprints
