"""Which samples an extraction uses, for what, and under which classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerlens.analysis.seeding import mix, sample_keys
from layerlens.data.corruptions import Corruption
from layerlens.data.source import Source
from layerlens.data.splits import Splits, split, split_around
from layerlens.extract.labelling import settle_classes
from layerlens.files.access import digest
from layerlens.models.loading import Model
from layerlens.models.tapped import TappedModel
from layerlens.trace.arrays import as_split


@dataclass(frozen=True)
class Selection:
    """`ids`, `split`, `answers` and `keys` describe the trace's samples. Features are cached under the `keys`."""

    splits: Splits
    own_classes: bool
    seed: int
    ids: np.ndarray
    split: np.ndarray
    answers: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, sources: Sequence[Source], model: Model, tapped: TappedModel, seed: int) -> "Selection":
        (main, *others), own_classes = settle_classes(sources, tapped, model.namings)
        test, checkpoint = others[0] if others else None, model.checkpoint
        splits = (
            split_around(main, test, checkpoint.trained, checkpoint.reserved) if checkpoint else split(main, test, seed)
        )
        held_out, spare = splits.held_out, splits.reserve
        columns = [held_out.ids, as_split(None, held_out.ids, seed), held_out.labels, held_out.fingerprints]
        if spare:
            extra = ["reserve/" + spare.ids, np.full(len(spare), "cal"), spare.labels, spare.fingerprints]
            columns = list(map(np.concatenate, zip(columns, extra, strict=True)))
        return cls(splits, own_classes, seed, *columns)

    @property
    def hash(self) -> str:
        train = self.splits.train
        return digest(train.fingerprints, train.labels, train.classes, self.keys, self.answers, self.ids.tolist())

    def tested(self, corruption: Corruption | None = None) -> Source:
        """The `test` samples. Corrupted, they are other samples to the cache."""
        source = self.splits.held_out.subset(np.flatnonzero(self.split == "test"))
        if corruption is None:
            return source
        salt = sample_keys(source.ids, self.seed, corruption.name)
        return source.with_fingerprints(mix(source.fingerprints.view(np.uint64), salt).view(np.int64))

    def keys_under(self, corruption: Corruption | None) -> np.ndarray:
        """`cal` stays clean, so that whatever is fitted on a corrupted trace is the clean run's."""
        keys = self.keys.copy()
        keys[self.split == "test"] = self.tested(corruption).fingerprints
        return keys
