"""Sorts a stream of padded sequences by length, so that a batch wastes little on padding."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from layerlens.analysis.parallel import spans
from layerlens.models.signature import Inputs, Signature, resized

# A batch, and its samples' places in the stream.
Arrival = tuple[np.ndarray, Inputs]

WINDOW_BATCHES = 128


def by_length(arrivals: Iterable[Arrival], signature: Signature, batch_size: int) -> Iterator[Arrival]:
    """Within windows of many batches. They rise and fall in turn, so that the samples at a seam are alike too."""
    window: list[Arrival] = []
    waiting, rising = 0, True
    for arrival in arrivals:
        window.append(arrival)
        waiting += len(arrival[0])
        if waiting >= WINDOW_BATCHES * batch_size:
            yield from _sorted(window, signature, batch_size, rising)
            window, waiting, rising = [], 0, not rising
    if window:
        yield from _sorted(window, signature, batch_size, rising)


def _sorted(window: Sequence[Arrival], signature: Signature, batch_size: int, rising: bool) -> Iterator[Arrival]:
    longest = max(inputs[0].shape[1] for _, inputs in window)
    rows = np.concatenate([rows for rows, _ in window])
    joined = tuple(
        torch.cat([resized(inputs[at], longest, pad) for _, inputs in window])
        for at, pad in enumerate(signature.pads or ())
    )
    order = np.argsort(signature.lengths(joined), kind="stable")
    order = order if rising else order[::-1].copy()
    for batch in spans(len(order), batch_size):
        yield rows[order[batch]], signature.trimmed(tuple(tensor[order[batch]] for tensor in joined))
