"""Checks that turn what users pass into the arrays that the analyses expect."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerlens.errors import LayerlensError

UNLABELLED = -1
UNLABELLED_MARKS = (-1, -100)


def as_array(values: Any, *, keep_text: bool = False) -> np.ndarray:
    """A NumPy view of an array, a list, a pandas column, or torch tensors on any device.

    With `keep_text`, a list's strings stay objects. NumPy would pad each to the length of the longest.
    """
    if keep_text and isinstance(values, list | tuple) and any(isinstance(value, str) for value in values):
        return np.array(values, object)
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # NumPy has no bfloat16.
        return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [as_array(item) for item in values]
    try:
        return np.asarray(values)
    except ValueError as error:
        raise LayerlensError("Expected one array, but its parts differ in shape.") from error


def as_column(values: Any, count: int | None, name: str) -> np.ndarray:
    """One value per sample, from shape (N,) or (N, 1)."""
    column = as_array(values)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1 or (count is not None and len(column) != count):
        expected = "one value per sample" if count is None else f"{count} values, one per sample"
        raise LayerlensError(f"Expected {name} to hold {expected}, but its shape is {column.shape}.")
    return column


def as_labels(values: Any, count: int | None, classes: int | None) -> np.ndarray:
    """Class indices as int64, with -1 for an unlabelled sample (given as -1, -100 or NaN)."""
    labels = as_column(values, count, "labels")
    if labels.dtype.kind not in "biuf":
        raise LayerlensError(f"Expected labels to be class indices, but they are of type {labels.dtype}.")
    if labels.dtype.kind == "f":
        labels = np.where(np.isnan(labels), UNLABELLED, labels)
        broken = ~np.isfinite(labels) | (labels != np.round(labels))
        if broken.any():
            raise LayerlensError(f"Labels must be whole numbers, but one is {labels[broken][0]}.")
    labels = labels.astype(np.int64)
    unlabelled = np.logical_or(*(labels == mark for mark in UNLABELLED_MARKS))
    known = labels[~unlabelled]
    if known.size and (known.min() < 0 or (classes is not None and known.max() >= classes)):
        allowed = "start at 0" if classes is None else f"lie in 0 to {classes - 1}, for {classes} classes"
        raise LayerlensError(
            f"Labels must {allowed}, but they run from {known.min()} to {known.max()}. "
            "If they count from 1, subtract 1. Mark an unlabelled sample with -1."
        )
    labels[unlabelled] = UNLABELLED
    return labels


def folded(name: str) -> str:
    """The same in any letter case, and however its accents and spaces are encoded."""
    return unicodedata.normalize("NFKC", name).casefold()


def label_lookup(*namings: Sequence[str]) -> dict[str, int]:
    """Each name's label, over one or more ways of naming the same classes. Exact spellings come first."""
    exact = {name: label for names in namings for label, name in enumerate(names)}
    labels_of: dict[str, set[int]] = {}
    for name, label in exact.items():
        labels_of.setdefault(folded(name), set()).add(label)
    # Classes that differ only in letter case must be spelled exactly.
    return {name: min(labels) for name, labels in labels_of.items() if len(labels) == 1} | exact


def find_labels(names: Sequence[str], lookup: dict[str, int]) -> list[int | None]:
    return [lookup.get(name, lookup.get(folded(name))) for name in names]


def as_logits(values: Any) -> np.ndarray:
    """The samples x classes logits of one layer."""
    logits = as_array(values)
    if logits.ndim != 2 or logits.dtype.kind not in "iuf" or logits.shape[1] < 2 or not len(logits):
        raise LayerlensError(
            "Expected logits to be numbers of shape (samples, classes), with at least 2 classes, "
            f"but got {logits.dtype} of shape {logits.shape}."
        )
    return logits


class BrokenLogits(LayerlensError):
    """A row of logits defines no distribution. `row` lets the caller name its sample and layer."""

    def __init__(self, row: int, where: str | None = None) -> None:
        super().__init__(
            f"The logits of {where or f'sample {row}'} hold NaN or +inf, or are all -inf. "
            "Check the model's output there, or leave that sample out."
        )
        self.row = row
