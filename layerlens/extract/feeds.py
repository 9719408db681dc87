"""The two ways that data reaches the backbone: files that layerlens reads, and a user's loaders."""

import io
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor, nn

from layerlens.analysis.seeding import seeded_order
from layerlens.data.batches import as_input, read_batches
from layerlens.data.corruptions import Corruption
from layerlens.data.images import Preprocessing, decode
from layerlens.data.loaders import TokenMask, as_batch, as_source, find_token_mask, in_order
from layerlens.data.source import Source
from layerlens.devices import to_device
from layerlens.errors import LayerlensError
from layerlens.extract.store import FeatureStore
from layerlens.models.entry import Inputs
from layerlens.progress import progress

THUMBNAILS, THUMBNAIL_SIDE = 128, 96


class FileFeed:
    """Samples are known before the pass, so only those that the cache lacks are decoded."""

    keywords = None

    def __init__(self, main: Source, test: Source | None, preprocessing: Preprocessing, device: Any) -> None:
        self.main, self.test, self.preprocessing, self.device = main, test, preprocessing, device

    def token_mask(self, model: nn.Module) -> None:
        return None

    def example(self, count: int) -> Inputs:
        return self._inputs(next(read_batches(self.main.subset(slice(count)), self.preprocessing, count)))

    def sources(self, store: FeatureStore) -> tuple[Source, Source | None]:
        return store.ranks.fingerprinted(self.main), self.test and store.ranks.fingerprinted(self.test)

    def _inputs(self, batch: Tensor) -> Inputs:
        return (as_input(to_device(batch, self.device), self.main, self.preprocessing),)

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
        if not len(missing := np.flatnonzero(~store.has(source.fingerprints))):
            return
        todo = source.subset(missing[store.ranks.share(len(missing), batch_size)])
        with store.filling() as add, progress(title, len(todo), source.kind.replace("features", "samples")) as advance:
            for number, batch in enumerate(read_batches(todo, self.preprocessing, batch_size, corruption, seed)):
                rows = slice(number * batch_size, (number + 1) * batch_size)
                add(self._inputs(batch), todo.fingerprints[rows], todo.ids[rows])
                advance(len(batch))


class LoaderFeed:
    """Samples are only known once they have been read, so `sources` makes the pass."""

    def __init__(self, data: Any, test: Any, classes: Sequence[str] | None, regression: bool, device: Any) -> None:
        self.loaders = [in_order(loader) for loader in (data, test) if loader is not None]
        names = getattr(getattr(data, "dataset", data), "classes", None) if classes is None else classes
        self.classes, self.regression, self.device = (None if names is None else list(names), regression, device)
        if (first := next(iter(self.loaders[0]), None)) is None:
            raise LayerlensError("The data loader gives no batches.")
        self.first = as_batch(first)
        self.keywords = self.first.keywords

    def token_mask(self, model: nn.Module) -> TokenMask | None:
        return find_token_mask(model, self.first)

    def example(self, count: int) -> Inputs:
        """The loader's own first batch, whatever `count` is."""
        return tuple(tensor.to(self.device) for tensor in self.first.inputs)

    def sources(self, store: FeatureStore) -> tuple[Source, Source | None]:
        found: list[Source | None] = []
        batches = sum(filter(None, map(_length, self.loaders)))
        if not store.has(self.first.fingerprints()).all():
            store.reserve(batches * len(self.first.answers) * store.bytes_per_sample())
        for name, loader in zip(("the data loader", "the test loader"), self.loaders, strict=False):
            if not (passed := list(self._pass(name, loader, store))):
                raise LayerlensError(f"{name.capitalize()} gives no batches.")
            answers, fingerprints = map(np.concatenate, zip(*passed, strict=True))
            found.append(as_source(name, answers, fingerprints, self.classes, self.regression))
        assert found[0]
        return found[0], [*found, None][1]

    def _pass(self, name: str, loader: Iterable[Any], store: FeatureStore) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        seen = 0
        with store.filling() as add, progress(name.capitalize(), _length(loader), "batches") as advance:
            for number, batch in enumerate(map(as_batch, loader)):
                keys = batch.fingerprints()
                if number % store.ranks.size == store.ranks.rank:
                    add(tuple(to_device(x, self.device) for x in batch.inputs), keys, seen + np.arange(len(keys)))
                seen += len(keys)
                advance(1)
                yield batch.answers.copy(), keys


def _length(loader: Any) -> int | None:
    """None for a loader that streams."""
    return len(loader) if isinstance(getattr(loader, "dataset", loader), Sized) else None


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
