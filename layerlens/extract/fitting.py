"""Fits a head, and its Laplace posterior, to the cached features of each tap."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import nn

from layerlens.analysis.seeding import seeded_order
from layerlens.data.source import Source
from layerlens.errors import LayerlensError, NotApplicable
from layerlens.extract.cache import FeatureCache
from layerlens.networks.heads import LinearHead
from layerlens.progress import progress
from layerlens.training.features import Examples, ReadFeatures, fit_and_select
from layerlens.training.laplace import MAX_CLASSES, LastLayer, fit_laplace
from layerlens.training.probes import PROBES


def require_fittable(train: Source) -> None:
    if len(train) < 3 or len(np.unique(train.labels)) < 2:
        raise LayerlensError(
            f"Heads are fitted on labelled samples with at least 2 different answers, but the training part of "
            f"{train.name} has {len(train)} with {len(np.unique(train.labels))}. Give a folder per class, "
            "or name the column with --label, and check --limit."
        )


def fit_heads(
    probe: str, train: Source, cache: FeatureCache, taps: int, device: torch.device, seed: int
) -> list[nn.Module]:
    fit: Callable[[ReadFeatures], nn.Module] = partial(_regressor, train)
    if train.classes is not None:
        fit = partial(_classifier, probe, train, seeded_order(train.ids, seed, "select"), device, seed)
    heads = []
    with torch.no_grad(), progress("Fitting heads", taps, "heads") as advance:
        for tap in range(taps):
            heads.append(fit(_reader(cache, tap, train)))
            advance(1)
    return heads


def _reader(cache: FeatureCache, tap: int, source: Source) -> ReadFeatures:
    return lambda rows: cache.read(tap, source.fingerprints[rows])


def _regressor(train: Source, read: ReadFeatures) -> nn.Module:
    # scikit-learn takes a second to import, and only regression needs it.
    from layerlens.training.bayesian import fit_bayesian

    return fit_bayesian(read(np.arange(len(train))).numpy(), train.labels)


def _classifier(
    probe: str, train: Source, order: np.ndarray, device: torch.device, seed: int, read: ReadFeatures
) -> nn.Module:
    present, labels = np.unique(train.labels, return_inverse=True)
    fitted = PROBES[probe](*fit_and_select(read, labels, order, device), len(present), seed)
    head = LinearHead(len(fitted.mean), classes := len(train.classes or ())).to(device)
    # Together, the classes with no training sample get less probability than one sample would give them.
    head.bias.fill_(-np.log(len(train) * classes))
    head.weight[present], head.bias[present] = fitted.weight, fitted.bias
    head.mean, head.scale = fitted.mean, fitted.scale
    return head


def fit_posteriors(heads: Sequence[nn.Module], train: Source, cache: FeatureCache) -> list[LastLayer]:
    linear = [head for head in heads if isinstance(head, LinearHead)]
    if len(linear) < len(heads):
        raise NotApplicable("it needs every exit to end in a torch.nn.Linear of its own")
    if len(linear[0].bias) > MAX_CLASSES:
        raise NotApplicable(f"it is stored for at most {MAX_CLASSES:,} classes")
    if not len(train):
        raise NotApplicable("it needs the training samples, and the data had none of them")
    rows = np.arange(len(train))
    examples = (
        Examples(_reader(cache, at, train), train.labels, rows, head.mean.device, 0) for at, head in enumerate(linear)
    )
    return [fit_laplace(head, (x for x, _ in blocks)) for head, blocks in zip(linear, examples, strict=True)]
