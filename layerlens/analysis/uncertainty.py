"""Intervals on measured numbers."""

import numpy as np

Z_95 = 1.959963984540054


def wilson_interval(share: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The 95% Wilson score interval for a share of `count` samples.

    >>> [round(float(end), 4) for end in wilson_interval(np.array(0.5), 100)]
    [0.4038, 0.5962]
    """
    prior = Z_95**2 / count
    centre, half = share + prior / 2, np.sqrt(prior * (share * (1 - share) + prior / 4))
    return (centre - half) / (1 + prior), (centre + half) / (1 + prior)
