"""A user's own DataLoader, Dataset or list of batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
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
            if places[-1] < len(self.indices or ()) and self.indices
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
    """From (inputs..., labels), (dict of inputs, labels), or one dict that holds `labels` too."""
    if isinstance(batch, Mapping) and (keys := columns_for(batch, "labels")):
        key = "labels" if "labels" in keys else keys[0]
        batch = {name: value for name, value in batch.items() if name != key}, batch[key]
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise LayerlensError("Expected each batch to be (inputs..., labels), or a dict with a `labels` entry.")
    *inputs, answers = batch
    keywords = None
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        named = {name: value for name, value in inputs[0].items() if isinstance(value, Tensor)}
        keywords, inputs = tuple(named), list(named.values())
    elif len(inputs) == 1 and isinstance(inputs[0], list | tuple):
        inputs = list(inputs[0])
    if not inputs or not all(isinstance(x, Tensor) and x.shape[:1] == inputs[0].shape[:1] for x in inputs):
        raise LayerlensError("Expected the inputs of a batch to be tensors, each with one row per sample.")
    tensors = tuple(x.float() if x.is_floating_point() else x for x in inputs)
    return Batch(tensors, keywords, as_column(answers, len(inputs[0]), "a batch's labels"))


def fingerprints_of(inputs: Sequence[Tensor]) -> np.ndarray:
    rows = [x.detach().cpu().contiguous().view(len(x), -1).view(torch.uint8).numpy() for x in inputs]
    return np.array([fingerprint(*parts) for parts in zip(*rows, strict=True)], np.int64)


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
