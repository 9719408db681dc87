"""Randomness keyed by sample id, so that no result depends on row order, block size or thread count."""

import zlib

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(keys: np.ndarray, salt: int | np.ndarray) -> np.ndarray:
    """New uint64 keys, unrelated to the old: the SplitMix64 output for state `keys` at step `salt`."""
    mixed = keys + (np.atleast_1d(salt).astype(np.uint64) + np.uint64(1)) * _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def sample_keys(ids: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """One uint64 per sample id. Different purposes get independent keys from one seed."""
    if ids.dtype.kind in "iu":
        keys = ids.astype(np.uint64)
    else:
        texts = [str(name).encode() for name in ids]
        keys = np.array([zlib.crc32(text) << 32 | zlib.crc32(text[::-1]) for text in texts], np.uint64)
    return mix(mix(mix(keys, 0), seed), zlib.crc32(purpose.encode()))


def seeded_order(ids: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """The row numbers, shuffled by a hash of their ids."""
    return np.argsort(sample_keys(ids, seed, purpose), kind="stable")


def seeded_share(ids: np.ndarray, share: float, seed: int, purpose: str) -> np.ndarray:
    """A mask that picks `share` of the samples, rounded down."""
    picked = np.zeros(len(ids), bool)
    picked[seeded_order(ids, seed, purpose)[: int(len(ids) * share + 1e-9)]] = True
    return picked


def uniform(keys: np.ndarray) -> np.ndarray:
    """One float32 in (0, 1) per key."""
    return ((keys >> np.uint64(41)).astype(np.int32).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)


def normal(keys: np.ndarray) -> np.ndarray:
    """One standard normal float32 per key, by Box and Muller's transform."""
    angle = uniform(keys << np.uint64(23)) * np.float32(2 * np.pi)
    return np.sqrt(np.float32(-2) * np.log(uniform(keys))) * np.cos(angle)
