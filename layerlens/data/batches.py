"""Batches of model inputs from a source, decoded on threads while the model works."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from layerlens.analysis.parallel import thread_map
from layerlens.analysis.seeding import sample_keys
from layerlens.data.corruptions import Corruption
from layerlens.data.images import Preprocessing, decode
from layerlens.data.source import Record, Source
from layerlens.errors import LayerlensError
from layerlens.progress import note

# Decoding a few batches at once keeps the decoders from interrupting the model's threads at every step.
DECODE_TOGETHER = 32


def read_batches(
    source: Source, preprocessing: Preprocessing, batch_size: int, corruption: Corruption | None = None, seed: int = 0
) -> Iterator[torch.Tensor]:
    """Pixels (N, H, W, C) in 0..255, or features (N, F), on the CPU and in the source's order."""
    keys = sample_keys(source.ids, seed, corruption.name).tolist() if corruption else []

    def prepare(row: int, record: Record) -> np.ndarray:
        if isinstance(record, np.ndarray):
            if not np.isfinite(record).all():
                raise LayerlensError(f"The features of {source.ids[row]} have a missing or infinite value.")
            return record
        pixels = preprocessing.pixels(decode(record, source.ids[row]))
        return corruption.apply(pixels, keys[row]) if corruption else pixels

    def stack(group: list[tuple[int, Record]]) -> torch.Tensor:
        arrays = [prepare(row, record) for row, record in group]
        if len({array.shape for array in arrays}) > 1:
            raise LayerlensError(f"The images in {source.name} differ in size. Choose one with --image-size.")
        return torch.from_numpy(np.stack(arrays))

    records = enumerate(source.records())
    together = batch_size * -(-DECODE_TOGETHER // batch_size)
    for stacked in thread_map(stack, iter(lambda: list(islice(records, together)), [])):
        yield from stacked.split(batch_size)


def as_input(batch: torch.Tensor, source: Source, preprocessing: Preprocessing) -> torch.Tensor:
    """What the model takes. Call it on the device: pixels are a quarter of the size to copy."""
    return preprocessing.normalise(batch) if source.kind == "images" else batch


def without_unreadable(*sources: Source | None) -> tuple[list[Any], list[str]]:
    """The sources less the images that cannot be decoded, and those images' ids. It costs a pass of decoding."""

    def readable(sample: tuple[Record, str]) -> bool:
        try:
            return isinstance(sample[0], np.ndarray) or bool(decode(*sample))
        except LayerlensError:
            return False

    kept: list[Source | None] = list(sources)
    skipped: list[str] = []
    for position, source in enumerate(sources):
        if source:
            good = np.fromiter(thread_map(readable, zip(source.records(), source.ids, strict=True)), bool)
            if not good.any():
                raise LayerlensError(f"None of the images in {source.name} can be read.")
            kept[position] = source.subset(good)
            skipped += source.ids[~good].tolist()
    if skipped:
        note(f"Skipped {len(skipped):,} unreadable images, such as {skipped[0]}.")
    return kept, skipped
