"""Samples that belong together. A unit is one independent draw: a group, with every copy of its samples."""

from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import as_array, as_column
from layerlens.analysis.seeding import seeded_order, seeded_share
from layerlens.errors import LayerlensError
from layerlens.progress import note
from layerlens.tabular.columns import distinct_texts, is_missing


def as_groups(values: Any, ids: np.ndarray) -> np.ndarray | None:
    """Whole numbers or texts, one per sample."""
    if values is None:
        return None
    column = as_column(as_array(values, keep_text=True), len(ids), "groups")
    if column.dtype.kind in "iu" or (column.dtype.kind == "f" and _are_whole(column)):
        return column.astype(np.int64)
    texts, places = distinct_texts(column)
    if (lacking := np.array([is_missing(text) for text in texts], bool)[places]).any():
        raise LayerlensError(
            f"Sample {ids[lacking][0]} has no group ({lacking.sum():,} in all). "
            "Give every sample one. A sample that is independent of all others gets a group of its own."
        )
    return np.array(texts, object)[places]


def _are_whole(numbers: np.ndarray) -> bool:
    return bool(((np.abs(numbers) < 2**53) & (numbers == numbers.round())).all())


def units_of(count: int, *keys: np.ndarray | None) -> np.ndarray:
    """A number from 0 for each sample, in order of appearance. Samples that share any of the `keys` share it."""
    codes = [pd.factorize(key)[0] for key in keys if key is not None]
    codes = [code for code in codes if count and code.max() < count - 1]
    if len(codes) < 2:
        return codes[0] if codes else np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Each sample is linked to a node for each of its keys.
    nodes = np.concatenate([code + count * at for at, code in enumerate(codes, 1)])
    size = count * (len(codes) + 1)
    links = coo_array((np.ones(len(nodes)), (np.tile(np.arange(count), len(codes)), nodes)), shape=(size, size))
    return pd.factorize(connected_components(links, directed=False)[1][:count])[0]


def share_of_units(ids: np.ndarray, units: np.ndarray, share: float, seed: int, purpose: str) -> np.ndarray:
    """A seeded mask over `share` of the units, which does not depend on the order of the rows."""
    if units.max(initial=-1) == len(units) - 1:
        return seeded_share(ids, share, seed, purpose)
    order = seeded_order(ids, seed, "representative")
    _, firsts = np.unique(units[order], return_index=True)
    return seeded_share(ids[order[firsts]], share, seed, purpose)[units]


def note_divided(groups: np.ndarray | None, split: np.ndarray) -> None:
    """Say so if the user's own split puts a group on both sides."""
    if groups is None:
        return
    if len(divided := pd.Index(groups[split == "cal"]).intersection(pd.Index(groups[split == "test"]))):
        note(
            f"Your split puts samples of one group in both `cal` and `test`: {len(divided):,} such groups, among them "
            f"{divided[0]}. So `test` is not independent of `cal`, and flatters what is fitted there. "
            "Without a split of your own, every group stays whole."
        )
