"""A user's own DataLoader, Dataset or list of batches."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, SequentialSampler

from layerlens.analysis.inputs import as_column, as_labels
from layerlens.data.source import Source, fingerprint
from layerlens.errors import LayerlensError
from layerlens.limits import require_within_limit

ANSWER_KEYS = ("labels", "label", "targets", "target", "y")
DATASET_BATCH = 64

# From a batch's inputs to a (samples, tokens) mask that is True at real tokens.
TokenMask = Callable[..., Tensor]


@dataclass(frozen=True)
class Batch:
    """`keywords` names the inputs if they came in a dict."""

    inputs: tuple[Tensor, ...]
    keywords: tuple[str, ...] | None
    answers: np.ndarray

    def fingerprints(self) -> np.ndarray:
        rows = [x.detach().cpu().contiguous().view(len(x), -1).view(torch.uint8).numpy() for x in self.inputs]
        return np.array([fingerprint(*parts) for parts in zip(*rows, strict=True)], np.int64)


def in_order(data: Any) -> Iterable[Any]:
    """Every sample once, in the data set's order, so that a sample's id is its index."""
    if isinstance(data, Dataset):
        return DataLoader(data, DATASET_BATCH)
    if isinstance(data, DataLoader) and data.batch_size and type(data.sampler) in (RandomSampler, SequentialSampler):
        workers: dict[str, Any] = {"num_workers": data.num_workers, "worker_init_fn": data.worker_init_fn}
        return DataLoader(data.dataset, data.batch_size, collate_fn=data.collate_fn, **workers)
    if not isinstance(data, Iterable) or isinstance(data, Iterator | Tensor | np.ndarray):
        raise LayerlensError(
            f"Expected a path, a DataLoader, a Dataset or a list of batches, not {type(data).__name__}."
        )
    return data


def as_batch(batch: Any) -> Batch:
    """From (inputs..., labels), (dict of inputs, labels), or one dict that holds `labels` too."""
    if isinstance(batch, Mapping) and (key := next((key for key in ANSWER_KEYS if key in batch), None)):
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


def real_tokens(token_mask: TokenMask | None, inputs: Sequence[Tensor]) -> Tensor | None:
    return None if token_mask is None else token_mask(*inputs).bool()


def find_token_mask(model: nn.Module, batch: Batch) -> TokenMask | None:
    """Reads the padding from an input named like Hugging Face's `attention_mask` or torch's `padding_mask`."""
    names = batch.keywords or tuple(inspect.signature(model.forward).parameters)
    for position, (name, tensor) in enumerate(zip(names, batch.inputs, strict=False)):
        if position and tensor.ndim == 2 and ("mask" in name or "pad" in name or tensor.dtype == torch.bool):
            marked = tensor != 0
            # A sequence is never all padding, so a row of one value shows which value marks a real token.
            if marked.all(dim=1).any() != (~marked).all(dim=1).any():
                marks_real = bool(marked.all(dim=1).any())
            elif "pad" in name or name == "attention_mask":
                marks_real = name == "attention_mask"
            else:
                raise LayerlensError(
                    f"Cannot tell whether True in `{name}` marks real tokens or padding. Pass token_mask=, "
                    "a function from the inputs to a mask that is True at real tokens."
                )
            return lambda *inputs: (inputs[position] != 0) == marks_real
    return None


def as_source(
    name: str, answers: np.ndarray, fingerprints: np.ndarray, names: Sequence[str] | None, regression: bool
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
    return Source(name, "tensors", rows, labels, classes, lambda _: iter(()), rows).with_fingerprints(fingerprints)
