"""Which samples an extraction uses, for what, and under which classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerlens.analysis.seeding import mix, sample_keys
from layerlens.data.classes import relabel
from layerlens.data.corruptions import Corruption
from layerlens.data.source import Source
from layerlens.data.splits import Splits, share_of, split, split_around
from layerlens.extract.labelling import Classes
from layerlens.files.access import digest
from layerlens.training.checkpoints import Checkpoint


@dataclass(frozen=True)
class Selection:
    """The trace's samples are the held-out ones, then the reserved ones. `tests` marks the former's `test` half."""

    splits: Splits
    tests: np.ndarray
    seed: int

    @classmethod
    def of(cls, sources: Sequence[Source], checkpoint: Checkpoint | None, seed: int) -> "Selection":
        main, test = sources[0], sources[1] if len(sources) > 1 else None
        splits = (
            split_around(main, test, *checkpoint.known_contents(sources)) if checkpoint else split(main, test, seed)
        )
        return cls(splits, ~share_of(splits.held_out, 0.5, seed, "cal"), seed)

    def under(self, classes: Classes) -> "Selection":
        """With labels that index `classes`."""
        train, held_out, reserve = self.splits.train, self.splits.held_out, self.splits.reserve
        relabelled = Splits(
            relabel(train, classes),
            relabel(held_out, classes),
            reserve and relabel(reserve, classes),
            self.splits.shared,
        )
        return replace(self, splits=relabelled)

    def trained_on(self, train: Source) -> "Selection":
        return replace(self, splits=replace(self.splits, train=train))

    @property
    def traced(self) -> list[Source]:
        held_out, reserve = self.splits.held_out, self.splits.reserve
        return [held_out, replace(reserve, ids="reserve/" + reserve.ids)] if reserve else [held_out]

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([source.ids for source in self.traced])

    @property
    def answers(self) -> np.ndarray:
        return np.concatenate([source.labels for source in self.traced])

    @property
    def split(self) -> np.ndarray:
        return np.where(np.pad(self.tests, (0, len(self.splits.reserve or ()))), "test", "cal")

    @property
    def hash(self) -> str:
        train = self.splits.train
        return digest(train.fingerprints, train.labels, train.classes, self.keys(), self.answers, self.ids.tolist())

    def tested(self, corruption: Corruption | None = None) -> Source:
        """The `test` samples. Corrupted, they are other samples to the cache."""
        source = self.splits.held_out.subset(self.tests)
        if corruption is None:
            return source
        salt = sample_keys(source.ids, self.seed, corruption.name)
        return source.with_fingerprints(mix(source.fingerprints.view(np.uint64), salt).view(np.int64))

    def keys(self, corruption: Corruption | None = None) -> np.ndarray:
        """What the samples' features are cached under. `cal` stays clean, so that what it fits is the clean run's."""
        keys = np.concatenate([source.fingerprints for source in self.traced])
        keys[self.split == "test"] = self.tested(corruption).fingerprints
        return keys
