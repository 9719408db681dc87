"""One-sided tests on a mean that hold at every sample size."""

import numpy as np

# The largest share of its wealth that the bettor may lose on one sample.
MAX_STAKE = 0.75


def binomial_lower_bound(successes: np.ndarray, count: int | np.ndarray, confidence: float | np.ndarray) -> np.ndarray:
    """Clopper and Pearson's bound: the exact binomial tail rejects every lower rate.

    >>> round(float(binomial_lower_bound(np.array(90), 100, 0.95)), 4)
    0.8363
    """
    # SciPy takes a tenth of a second to import, and most commands never get here.
    from scipy.special import betaincinv

    return np.where(successes > 0, betaincinv(np.maximum(successes, 1), count - successes + 1, 1 - confidence), 0)


def mean_is_below(values: np.ndarray, limit: float, ceiling: float, confidence: float) -> np.ndarray:
    """Whether betting (Waudby-Smith and Ramdas) shows the mean along the last axis to be under `limit`.

    No value may be able to exceed `ceiling`, and the samples must be in random order.
    """
    if limit >= ceiling:
        return np.ones(values.shape[:-1], bool)
    count, evidence = values.shape[-1], -np.log1p(-confidence)
    edge = (limit - values) / (ceiling - limit)
    # Each bet uses only the samples before it, starting from a guess of the variance worth one sample.
    before, seen = np.cumsum(edge, axis=-1) - edge, np.arange(1, count + 1)
    surprise = (edge - before / seen) ** 2
    variance = (0.25 + np.cumsum(surprise, axis=-1) - surprise) / seen
    stake = np.minimum(np.sqrt(2 * evidence / (count * variance)), MAX_STAKE)
    return np.cumsum(np.log1p(stake * edge), axis=-1).max(axis=-1) >= evidence
