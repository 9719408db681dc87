"""Keyed gamma draws. AVCS takes one for every class in every set, so each costs only a 32-bit hash."""

from functools import cache

import numpy as np

# Consecutive draws of one key lie this far apart.
STRIDE = np.uint32(0x9E3779B9)
LEVELS = 1 << 16


@cache
def _normal_quantiles() -> np.ndarray:
    # Imported here, so that commands which draw nothing start sooner.
    from scipy.special import ndtri

    return ndtri((np.arange(LEVELS) + 0.5) / LEVELS).astype(np.float32)


def _hashed(keys: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser."""
    bits = keys ^ (keys >> np.uint32(16))
    for factor, shift in ((0x85EBCA6B, 13), (0xC2B2AE35, 16)):
        bits *= np.uint32(factor)
        bits ^= bits >> np.uint32(shift)
    return bits


def gamma(shape: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """One float32 Gamma(shape) draw per uint32 key, by Marsaglia and Tsang's method. Each shape is at least 1."""
    centre, bits = np.subtract(shape, np.float32(1 / 3), dtype=np.float32).ravel(), _hashed(keys.ravel())
    draw = _normal_quantiles().take(bits >> np.uint32(16), mode="wrap")
    slope = draw / np.sqrt(centre)
    root = slope * np.float32(1 / 3) + np.float32(1)
    result = np.square(root)
    result *= root
    result *= centre
    # Their quick test, scaled for the shape: the chance of a rejection is under 0.0221 draw^4 / centre.
    risk = np.square(np.multiply(slope, draw, out=slope), out=slope)
    chance = (bits & np.uint32(LEVELS - 1)).view(np.int32).astype(np.float32)
    doubtful = np.flatnonzero(chance < np.multiply(risk, np.float32(0.0221 * LEVELS), out=risk))
    # In float64, because the terms cancel when the shape is large.
    cube = np.maximum(root.take(doubtful), 1e-30, dtype=float) ** 3
    limit = centre.take(doubtful) * (1 - cube + np.log(cube)) + draw.take(doubtful) ** 2 / 2
    if len(again := doubtful[np.log1p(-(chance.take(doubtful) + 0.5) / LEVELS) >= limit]):
        result[again] = gamma(shape.take(again), bits.take(again) + STRIDE)
    return result.reshape(shape.shape)
