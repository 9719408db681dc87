"""Class-wise ECE: the calibration of every class's probability, not only the top one."""

from typing import Any

import numpy as np

from layerlens.analysis.calibration import bin_index
from layerlens.analysis.parallel import map_tiles
from layerlens.analysis.rows import as_labelled_logits, at_columns
from layerlens.analysis.softmax import softmax
from layerlens.errors import LayerlensError

# Places in the flattened totals, and what to add at each.
Entries = tuple[np.ndarray, np.ndarray]


def classwise_ece(logits: Any, labels: Any, bins: int = 15) -> float:
    """The mean over classes of the ECE of that class's probability, over all samples.

    Parameters
    ----------
    logits : array of shape (samples, classes)
    labels : array of shape (samples,)
        Class numbers. Samples with -1 are left out.
    bins : int
        How many bins of equal width.

    >>> round(classwise_ece(np.log([[0.9, 0.1]] * 4), [0, 0, 1, 1]), 4)
    0.4
    """
    logits, labels = as_labelled_logits(logits, labels)
    gaps, part = ClassGaps(1, logits.shape[1], bins), np.zeros(len(labels), np.intp)
    gaps.add(gaps.measure(logits, labels, part))
    return float(gaps.absolute()[0] / len(labels))


class ClassGaps:
    """Per part of the samples, class and bin: how many more samples have that label than the probabilities expect.

    Blocks of samples can be measured on any thread, and then added.
    """

    def __init__(self, parts: int, classes: int, bins: int) -> None:
        if bins < 1:
            raise LayerlensError(f"Expected at least 1 bin, but got {bins}.")
        self.totals = np.zeros((parts, classes, bins))

    def measure(self, logits: np.ndarray, labels: np.ndarray, part: np.ndarray) -> list[Entries]:
        parts, classes, bins = self.totals.shape

        def of_tile(tile: slice) -> list[Entries]:
            probabilities, own = softmax(logits, tile=tile), part[tile]
            flat = probabilities.ravel("K")
            label_bins = bin_index(at_columns(probabilities, labels[tile]), bins)
            # Few probabilities of a row can pass the first bin. Only they are binned, and the first gets the rest.
            at = np.flatnonzero(flat > 1 / bins)
            large, flat[at] = flat.take(at), 0
            if probabilities.flags.c_contiguous:
                column = at - (row := at // classes) * classes
            else:
                row = at - (column := at // len(own)) * len(own)
            present = np.flatnonzero(np.bincount(own)) if parts > 1 else own[:1]
            small = [np.einsum("ij->j", probabilities[own == each] if parts > 1 else probabilities) for each in present]
            return [
                ((own * classes + labels[tile]) * bins + label_bins, np.ones(len(own))),
                ((own.take(row) * classes + column) * bins + bin_index(large, bins), -large.astype(float)),
                ((present[:, None] * classes + np.arange(classes)).ravel() * bins, -np.concatenate(small, dtype=float)),
            ]

        return [entries for tile in map_tiles(of_tile, *logits.shape) for entries in tile]

    def add(self, measured: list[Entries]) -> None:
        for cells, amounts in measured:
            np.add.at(self.totals.ravel(), cells, amounts)

    def absolute(self) -> np.ndarray:
        """Each part's class-wise ECE, times its count of samples."""
        return np.abs(self.totals).sum(axis=2).mean(axis=1)
