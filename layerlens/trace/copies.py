"""Samples that are copies of one another, found from the model's outputs alone.

Equal outputs show a copy only if chance cannot explain them. Rounded probabilities, votes, the leaves of a tree and
saturated outputs all tie by chance.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from layerlens.analysis.parallel import spans
from layerlens.analysis.seeding import mix, seeded_order

# So many other samples are read too, to see how often outputs coincide.
WITNESSES = 512
# With fewer different outputs than this, or fewer different numbers in them, a model is discrete or rounded.
FEWEST_OUTPUTS, FEWEST_VALUES = 8, 256
# Copies share their label, but for a few slips. Samples that merely reach the same leaf do not.
MOST_DISPUTED = 0.2
CHUNK_VALUES = 1 << 21


def first_equal(keys: np.ndarray) -> np.ndarray:
    """For each key, the position of the first that equals it."""
    codes, _ = pd.factorize(keys)
    return np.flatnonzero(~pd.Index(codes).duplicated())[codes]


def find_copies(hints: np.ndarray, read: Callable[[np.ndarray], np.ndarray], labels: np.ndarray) -> np.ndarray:
    """For each sample, the row of the first sample of which it is a copy, or else its own row.

    `hints` (samples, a few) are cheap, and equal for copies. `read(rows)` gives the outputs (layers, samples, values),
    and is called only if some hints are equal.
    """
    copies = np.arange(len(hints))
    hinted = pd.Index(_hashes(hints)).duplicated(keep=False)
    if not hinted.any():
        return copies
    layers, _, values = read(copies[:1]).shape
    # One layer of two classes is a single number, whose ties cannot be told from chance.
    if layers == 1 and values <= 2:
        return copies
    step = max(CHUNK_VALUES // (layers * values), 4 * FEWEST_OUTPUTS)
    witnesses = np.sort(seeded_order(copies, 0, "witnesses")[: min(WITNESSES, step)])
    if _are_discrete(_flat(read(witnesses))):
        return copies
    rows = np.union1d(np.flatnonzero(hinted), witnesses)
    chunks = [_hashes_of_halves(_flat(read(rows[span]))) for span in spans(len(rows), step)]
    front, back = np.concatenate(chunks, axis=1)
    first = first_equal(mix(front, 0) ^ back)
    if _are_disputed(first, labels[rows]):
        return copies
    # Where outputs tie by chance, some other sample has half of them too.
    distinct = first == np.arange(len(rows))
    by_chance = np.zeros(len(rows), bool)
    for half in (front, back):
        by_chance[distinct] |= pd.Index(half[distinct]).duplicated(keep=False)
    copies[rows] = np.where(by_chance[first], rows, rows[first])
    return copies


def _flat(outputs: np.ndarray) -> np.ndarray:
    return outputs.swapaxes(0, 1).reshape(outputs.shape[1], -1)


def _hashes(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        bits = np.add(values, 0, dtype=np.float32, order="C").view(np.uint32)
    return bits @ (mix(np.arange(bits.shape[1], dtype=np.uint64), 0) | np.uint64(1))


def _hashes_of_halves(values: np.ndarray) -> np.ndarray:
    return np.stack([_hashes(half) for half in np.array_split(values, 2, axis=1)])


def _are_discrete(outputs: np.ndarray) -> bool:
    different = len(np.unique(_hashes(outputs)))
    return different < FEWEST_OUTPUTS or len(np.unique(outputs)) < min(FEWEST_VALUES, 1.5 * different)


def _are_disputed(first: np.ndarray, labels: np.ndarray) -> bool:
    """Whether tied samples differ in their labels too often to be copies."""
    compared = (first != np.arange(len(first))) & (labels >= 0) & (labels[first] >= 0)
    tied, disputed = np.unique(first[compared]), np.unique(first[compared & (labels != labels[first])])
    return len(disputed) > MOST_DISPUTED * len(tied) + 1
