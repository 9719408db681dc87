"""Divides samples into `train` (fits heads), `cal` (fits temperatures, policies, sets) and `test`.

A sample is its content, so all copies of one content lie on the same side of every split. So does a group.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from layerlens.analysis.seeding import seeded_order, seeded_share
from layerlens.data.source import Source
from layerlens.errors import LayerlensError
from layerlens.progress import note
from layerlens.trace.groups import share_of_units, units_of

# Starts the id of a sample that was kept back from training, since a test set may use the same ids.
RESERVE = "reserve/"
TRAIN_SHARE = 0.7
SELECT_SHARE = 0.15
# Real data sets repeat a few training samples among their test samples. Many more are a mistake.
FEW_SHARED, MOST_SHARED = 0.1, 0.5


@dataclass(frozen=True)
class Splits:
    """`held_out` is halved into `cal` and `test`. `reserve` was kept back from training, and joins `cal`.

    `shared` counts the samples that were left out of `held_out` because they, or others of their group, train.
    """

    train: Source
    held_out: Source
    reserve: Source | None = None
    shared: int = 0


def limited(source: Source, limit: int | None, seed: int) -> Source:
    if limit is not None and limit < 1:
        raise LayerlensError(f"--limit must be at least 1, but it is {limit}.")
    return source if limit is None else source.subset(np.sort(seeded_order(source.ids, seed, "limit")[:limit]))


def first_copies(source: Source) -> np.ndarray:
    """For each sample, the position of the first sample with the same content."""
    _, first, content = np.unique(source.fingerprints, return_index=True, return_inverse=True)
    return first[content]


def units_in(source: Source) -> np.ndarray:
    """Equal for samples of one group or one content."""
    return units_of(len(source), source.fingerprints, source.groups)


def share_of(source: Source, share: float, seed: int, purpose: str) -> np.ndarray:
    """A seeded mask over `share` of the contents, or of the groups."""
    if source.group:
        return share_of_units(source.ids, units_in(source), share, seed, purpose)
    distinct, content = np.unique(first_copies(source), return_inverse=True)
    return seeded_share(source.ids[distinct], share, seed, purpose)[content]


def fit_and_select(train: Source, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions, in seeded order, of the samples that fit a probe and of those that choose its settings."""
    selects = share_of(train, max(SELECT_SHARE, 1 / (units_in(train).max() + 1)), seed, "select")
    order = seeded_order(train.ids, seed, "select")
    return order[~selects[order]], order[selects[order]]


def split(main: Source, test: Source | None, seed: int) -> Splits:
    """With no `test`, 30% of `main` is held out."""
    if test is None:
        trains = share_of(main, TRAIN_SHARE, seed, "train")
        return Splits(main.subset(trains), main.subset(~trains))
    unseen = _without_groups_of(main, _without_trained(test, main.fingerprints))
    return Splits(main, unseen, shared=len(test) - len(unseen))


def split_around(main: Source, test: Source | None, trained: np.ndarray, reserved: np.ndarray) -> Splits:
    """The splits for a trained network, given the fingerprints of what it saw and what it kept back."""
    seen = np.isin(main.fingerprints, trained)
    if test is None:
        if seen.all():
            raise _overlap(main, seen)
        return Splits(main.subset(seen), _without_groups_of(main.subset(seen), main.subset(~seen)))
    unseen = _without_groups_of(main.subset(seen), _without_trained(test, trained))
    spare = np.isin(main.fingerprints, reserved) & ~seen & ~np.isin(main.fingerprints, test.fingerprints)
    spare &= ~_in_groups_of(main.subset(seen), main) & ~_in_groups_of(test, main)
    return Splits(main.subset(seen), unseen, main.subset(spare) if spare.any() else None, len(test) - len(unseen))


def _in_groups_of(other: Source, source: Source) -> np.ndarray:
    return pd.Index(source.groups).isin(other.groups) if source.group else np.zeros(len(source), bool)


def _without_groups_of(train: Source, held_out: Source) -> Source:
    """A head that has seen a patient is too good on that patient's other samples."""
    shared = _in_groups_of(train, held_out)
    if not shared.any():
        return held_out
    cause = (
        f"{shared.sum():,} of the {len(held_out):,} held-out samples in {held_out.name} share their `{held_out.group}` "
        f"with training samples, such as {held_out.ids[shared][0]}"
    )
    if shared.mean() > MOST_SHARED:
        raise LayerlensError(
            f"{cause}. Give held-out data from other groups, or give all the samples as one table with no split: "
            "layerlens then keeps each group whole."
        )
    note(f"{cause}. They are left out.")
    return held_out.subset(~shared)


def _without_trained(held_out: Source, trained: np.ndarray) -> Source:
    shared = np.isin(held_out.fingerprints, trained)
    if not shared.any():
        return held_out
    # Where different samples are often equal, as short rows of whole numbers are, more are shared by chance.
    _, copies = np.unique(trained, return_counts=True)
    repeated = copies[copies > 1].sum() / len(trained)
    if shared.mean() > min(FEW_SHARED + 2 * repeated, MOST_SHARED):
        raise _overlap(held_out, shared)
    note(
        f"Left out {shared.sum():,} held-out samples that are training samples too, such as {held_out.ids[shared][0]}."
    )
    return held_out.subset(~shared)


def _overlap(held_out: Source, shared: np.ndarray) -> LayerlensError:
    return LayerlensError(
        f"{shared.sum():,} of the held-out samples in {held_out.name} are also training samples, by their content, "
        f"such as {held_out.ids[shared][0]}. A sample that fits a head cannot test it: give separate held-out data."
    )
