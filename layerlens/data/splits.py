"""Divides samples into `train` (fits heads), `cal` (fits temperatures, policies, sets) and `test`."""

from dataclasses import dataclass

import numpy as np

from layerlens.analysis.seeding import seeded_order, seeded_share
from layerlens.data.source import Source
from layerlens.errors import LayerlensError

TRAIN_SHARE = 0.7


@dataclass(frozen=True)
class Splits:
    """`held_out` is halved into `cal` and `test`. `reserve` was kept back from training, and joins `cal`."""

    train: Source
    held_out: Source
    reserve: Source | None = None


def limited(source: Source, limit: int | None, seed: int) -> Source:
    if limit is not None and limit < 1:
        raise LayerlensError(f"--limit must be at least 1, but it is {limit}.")
    return source if limit is None else source.subset(np.sort(seeded_order(source.ids, seed, "limit")[:limit]))


def split(main: Source, test: Source | None, seed: int) -> Splits:
    """With no `test`, 30% of `main` is held out. Unlabelled samples cannot train, and are left out of that."""
    if test is None:
        trains = seeded_share(main.ids, TRAIN_SHARE, seed, "train")
        return Splits(main.subset(trains & main.labelled), main.subset(~trains))
    refuse_overlap(test, main.fingerprints)
    return Splits(main.subset(main.labelled), test)


def split_around(main: Source, test: Source | None, trained: np.ndarray, reserved: np.ndarray) -> Splits:
    """The splits for a trained network, given the fingerprints of what it saw and what it kept back."""
    seen = np.isin(main.fingerprints, trained)
    if test is None:
        if seen.all():
            refuse_overlap(main, trained)
        return Splits(main.subset(seen), main.subset(~seen))
    refuse_overlap(test, trained)
    spare = np.isin(main.fingerprints, reserved) & ~np.isin(main.fingerprints, test.fingerprints)
    return Splits(main.subset(seen), test, main.subset(spare) if spare.any() else None)


def refuse_overlap(held_out: Source, trained: np.ndarray) -> None:
    shared = np.isin(held_out.fingerprints, trained)
    # Tensors have no names, so equal ones can be different samples: about as often as within the training set.
    by_chance = 0.0
    if held_out.kind == "tensors":
        repeats = np.unique(trained, return_counts=True)[1]
        by_chance = min(0.02 + 2 * repeats[repeats > 1].sum() / len(trained), 1.0)
    if shared.mean() > by_chance:
        raise LayerlensError(
            f"{shared.sum():,} of the held-out samples in {held_out.name} are also training samples, such as "
            f"{held_out.ids[shared][0]}. A sample that fits a head cannot test it: give separate held-out data."
        )
