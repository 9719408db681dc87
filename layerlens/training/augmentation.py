"""Randomly cropped and flipped training batches. The same generator state gives the same batches.

The first `skip` of them only take their draws, as a resumed epoch needs.
"""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from layerlens.analysis.parallel import thread_map
from layerlens.data.batches import read_batches
from layerlens.data.images import Preprocessing, decode
from layerlens.data.source import Record, Source
from layerlens.files.mapped import spill


class SmallImages:
    """Decoded once and kept on the device. A batch is padded, shifted and flipped in one gather."""

    def __init__(self, source: Source, preprocessing: Preprocessing, shift: int, device: torch.device) -> None:
        pixels = torch.cat(list(read_batches(source, preprocessing, 512)))
        self.size, self.shift = pixels.shape[1], shift
        self.padded = torch.nn.functional.pad(pixels, (0, 0, shift, shift, shift, shift)).to(device)

    def batches(self, rows: Sequence[np.ndarray], random: np.random.Generator, skip: int = 0) -> Iterator[Tensor]:
        steps = np.arange(self.size)
        for number, batch in enumerate(rows):
            down, across = random.integers(2 * self.shift + 1, size=(2, len(batch), 1)) + steps
            across = np.where(random.random((len(batch), 1)) < 0.5, across, across[:, ::-1])
            index = (batch[:, None, None], down[:, :, None], across[:, None, :])
            if number >= skip:
                yield self.padded[tuple(torch.from_numpy(axis).to(self.padded.device) for axis in index)]


class LargeImages:
    """Decoded afresh each epoch, on threads, with ImageNet's usual random resized crop."""

    def __init__(self, source: Source, size: int) -> None:
        self.ids, self.size = source.ids, size
        # Parquet cannot be read in random order, so its images are copied to a temporary file.
        self.spill = tempfile.TemporaryFile()  # noqa: SIM115
        self.reading = threading.Lock()
        self.places = [self._place(record) for record in source.records()]

    def _place(self, record: Record) -> Path | tuple[int, int]:
        if isinstance(record, Path):
            return record
        spill(bytes(record), self.spill)
        return len(record), self.spill.tell() - len(record)

    def batches(self, rows: Sequence[np.ndarray], random: np.random.Generator, skip: int = 0) -> Iterator[Tensor]:
        def stack(job: tuple[np.ndarray, np.ndarray]) -> Tensor:
            return torch.from_numpy(np.stack([self._crop(row, draw) for row, draw in zip(*job, strict=True)]))

        jobs = ((batch, random.random((len(batch), 5))) for batch in rows)
        return thread_map(stack, islice(jobs, skip, None))

    def _record(self, place: Path | tuple[int, int]) -> Record:
        if isinstance(place, Path):
            return place
        size, offset = place
        with self.reading:
            self.spill.seek(offset)
            return self.spill.read(size)

    def _crop(self, row: int, draw: np.ndarray) -> np.ndarray:
        image = decode(self._record(self.places[row]), self.ids[row])
        area, aspect = (0.08 + 0.92 * draw[0]) * image.width * image.height, (4 / 3) ** (2 * draw[1] - 1)
        width, height = min((area * aspect) ** 0.5, image.width), min((area / aspect) ** 0.5, image.height)
        left, top = draw[2] * (image.width - width), draw[3] * (image.height - height)
        box = (left, top, left + width, top + height)
        pixels = np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR, box))
        return pixels[:, ::-1] if draw[4] < 0.5 else pixels
