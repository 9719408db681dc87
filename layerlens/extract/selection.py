"""Which samples an extraction uses, for what, and under which classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.seeding import mix, sample_keys
from layerlens.data.classes import relabel
from layerlens.data.corruptions import Corruption
from layerlens.data.source import Source
from layerlens.data.splits import RESERVE, Splits, share_of, split, split_around, units_in
from layerlens.errors import LayerlensError
from layerlens.extract.labelling import Classes
from layerlens.files.access import digest
from layerlens.tabular.kept import Kept
from layerlens.trace.metadata import as_metadata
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
        if main.group and (_count_units(splits.held_out) < 2 or (not checkpoint and _count_units(splits.train) < 2)):
            raise LayerlensError(
                f"There are too few different `{main.group}` to keep each one whole: "
                "the training samples need 2, and the held-out samples 2 more, one for `cal` and one for `test`."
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
        if not reserve:
            return [held_out]
        kept = None if reserve.kept is None else reserve.kept.rename(lambda name: f"{RESERVE}{name}")
        return [held_out, replace(reserve, ids=RESERVE + reserve.ids, kept=kept)]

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
        groups = [source.groups.tolist() for source in (train, *self.traced) if source.groups is not None]
        ids = self.ids.tolist()
        return digest(train.fingerprints, train.labels, train.classes, self.keys(), self.answers, ids, *groups)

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


def _count_units(source: Source) -> int:
    return int(units_in(source).max(initial=-1)) + 1


def sample_fields(sources: Sequence[Source], kept: Kept) -> dict[str, Any]:
    """The fields of a trace that say which samples it has: those of `sources`, one after another."""
    ids = np.concatenate([source.ids for source in sources])
    fields = {"ids": ids, "copies": np.concatenate([source.fingerprints for source in sources])}
    if not kept:
        return fields
    columns = pd.concat([source.kept.loc[source.ids] for source in sources if source.kept is not None])
    groups = [source.groups for source in sources if source.groups is not None]
    metadata = as_metadata(kept.metadata(columns.reset_index(drop=True)), ids)
    return fields | {"groups": np.concatenate(groups) if groups else None, "metadata": metadata}
