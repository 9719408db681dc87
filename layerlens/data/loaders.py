"""A user's own DataLoader, Dataset or list of batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from layerlens.analysis.inputs import as_column, as_labels
from layerlens.data.source import Source, fingerprint
from layerlens.errors import LayerlensError
from layerlens.limits import require_within_limit
from layerlens.tabular.names import columns_for

DATASET_BATCH = 64


@dataclass(frozen=True)
class Batch:
    """`keywords` names the inputs if they came in a dict."""

    inputs: tuple[Tensor, ...]
    keywords: tuple[str, ...] | None
    answers: np.ndarray


@dataclass(frozen=True)
class Loader:
    """A user's data, in a fixed order. `indices` are its samples' places in its data set, where it has one."""

    batches: Iterable[Any]
    indices: list[int] | None = None
    classes: list[str] | None = None

    @classmethod
    def of(cls, data: Any) -> "Loader":
        """Every sample once, in the data set's order, however the loader shuffles, weights or shares them out."""
        if isinstance(data, Dataset):
            data = DataLoader(data, DATASET_BATCH)
        if not isinstance(data, Iterable) or isinstance(data, Iterator | Tensor | np.ndarray):
            raise LayerlensError(
                f"Expected a path, a DataLoader, a Dataset or a list of batches, not {type(data).__name__}."
            )
        if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset) or not data.batch_sampler:
            return cls(data, classes=_class_names(data))
        indices = _drawn_from(data)
        ordered = DataLoader(
            data.dataset,
            data.batch_size or len(next(iter(data.batch_sampler))),
            sampler=indices,
            collate_fn=data.collate_fn,
            num_workers=data.num_workers,
            worker_init_fn=data.worker_init_fn,
        )
        return cls(ordered, indices, _class_names(data))

    def ids(self, start: int, count: int) -> np.ndarray:
        places = np.arange(start, start + count)
        # A collate function can make several samples of one.
        return (
            np.array(self.indices[start : start + count])
            if start + count <= len(self.indices or ()) and self.indices
            else places
        )

    @property
    def length(self) -> int | None:
        """The count of batches, or None for a loader that streams."""
        is_known = isinstance(getattr(self.batches, "dataset", self.batches), Sized)
        return len(self.batches) if is_known and isinstance(self.batches, Sized) else None


def _drawn_from(loader: Any) -> list[int]:
    """The samples that a DataLoader can give."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero().flatten().tolist()
    if isinstance(sampler, RandomSampler):
        return list(range(len(sampler.data_source)))
    if isinstance(sampler, DistributedSampler):
        return list(range(len(loader.dataset)))
    drawn = sampler if type(loader.batch_sampler) is BatchSampler else chain.from_iterable(loader.batch_sampler)
    return np.unique(list(drawn or ())).tolist()


def _class_names(data: Any) -> list[str] | None:
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    # After a transform of the labels, `classes` no longer names them.
    if getattr(data, "classes", None) is None or getattr(data, "target_transform", None):
        return None
    return list(map(str, data.classes))


def as_batch(batch: Any) -> Batch:
    """From (inputs..., labels), (dict of inputs, labels), one dict with `labels` in it, or the inputs alone."""
    given, answers = list(batch) if isinstance(batch, list | tuple) else [batch], None
    if len(given) == 1 and isinstance(given[0], Mapping) and (keys := columns_for(given[0], "labels")):
        key = "labels" if "labels" in keys else keys[0]
        given, answers = [{name: value for name, value in given[0].items() if name != key}], given[0][key]
    elif len(given) > 1 and prod(getattr(given[-1], "shape", ())[1:]) == 1:
        answers = given.pop()
    keywords = None
    if len(given) == 1 and isinstance(given[0], Mapping):
        named = {name: value for name, value in given[0].items() if isinstance(value, Tensor)}
        keywords, given = tuple(named), list(named.values())
    elif len(given) == 1 and isinstance(given[0], list | tuple):
        given = list(given[0])
    if not given or not all(isinstance(x, Tensor) and x.shape[:1] == given[0].shape[:1] for x in given):
        raise LayerlensError(
            "Expected each batch to be (inputs..., labels) or a dict, whose inputs are tensors with one row per sample."
        )
    inputs = tuple(x.float() if x.is_floating_point() else x for x in given)
    answers = np.full(len(inputs[0]), np.nan) if answers is None else answers
    return Batch(inputs, keywords, as_column(answers, len(inputs[0]), "a batch's labels"))


def fingerprints_of(inputs: Sequence[Tensor], keep: Tensor | None = None) -> np.ndarray:
    """Padding is no part of a sample's content. `keep` is False there."""
    arrays = [x.detach().cpu().contiguous().numpy() for x in inputs]
    real = None if keep is None else keep.cpu().numpy()

    def content(array: np.ndarray, row: int) -> bytes:
        is_padded = real is not None and array.shape[:2] == real.shape
        return (array[row][real[row]] if real is not None and is_padded else array[row]).tobytes()

    return np.array([fingerprint(*(content(x, row) for x in arrays)) for row in range(len(arrays[0]))], np.int64)


def as_source(
    name: str,
    ids: np.ndarray,
    answers: np.ndarray,
    fingerprints: np.ndarray,
    names: Sequence[str] | None,
    regression: bool,
) -> Source:
    """What was learnt about a loader's samples in one pass over it. They cannot be read again by row."""
    classes = None
    if not regression:
        if answers.dtype.kind == "f" and (answers[np.isfinite(answers)] % 1).any():
            raise LayerlensError("The labels are not whole numbers. For numeric targets, pass regression=True.")
        answers = as_labels(answers, None, len(names) if names else None)
        require_within_limit("classes", int(answers.max()) + 1)
        classes = tuple(map(str, names or range(answers.max() + 1)))
    rows = np.arange(len(answers))
    labels = answers.astype(float) if regression else answers
    return Source(name, "tensors", ids, labels, classes, lambda _: iter(()), rows).with_fingerprints(fingerprints)
