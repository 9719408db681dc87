"""Fits a head, and its Laplace posterior, to the cached features of each tap."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from layerlens.analysis.seeding import seeded_order
from layerlens.data.source import Source
from layerlens.errors import LayerlensError, NotApplicable
from layerlens.extract.labelling import exits_are_raw
from layerlens.extract.store import FeatureStore
from layerlens.heads.features import Examples, ReadFeatures, fit_and_select
from layerlens.heads.laplace import MAX_CLASSES, LastLayer, fit_laplace
from layerlens.heads.modules import LinearHead
from layerlens.heads.probes import PROBES
from layerlens.heads.strong_probe import fit_strong
from layerlens.models.tapped import TappedModel
from layerlens.training.resuming import Snapshot

OWN_EXITS, BAYESIAN = "own", "bayesian"


def choose_probe(probe: str | None, tapped: TappedModel, regression: bool) -> str:
    """A kind of probe, or `own` for a model's own exits, or `bayesian` for regression."""
    if regression and tapped.has_exits and not all(tap.before for tap in tapped.taps):
        raise LayerlensError("Not every exit ends in a torch.nn.Linear, so name the exits' features with --taps.")
    if probe and regression:
        raise LayerlensError("Regression always uses Bayesian linear heads. Drop --probe.")
    if probe and tapped.has_exits:
        raise LayerlensError("This model has exits of its own. Drop --probe, or name modules to probe with --taps.")
    if tapped.has_exits and not regression:
        exits_are_raw(tapped.outputs)  # Exits that are no logits are refused before the pass.
        return OWN_EXITS
    return BAYESIAN if regression else probe or "linear"


def require_fittable(train: Source) -> None:
    if len(train) < 3 or len(np.unique(train.labels)) < 2:
        raise LayerlensError(
            f"Heads are fitted on labelled samples with at least 2 different answers, but the training part of "
            f"{train.name} has {len(train)} with {len(np.unique(train.labels))}. Give a folder per class, "
            "or name the column with --label, and check --limit."
        )


@torch.no_grad()
def fit_head(probe: str, train: Source, store: FeatureStore, tap: int, seed: int, snapshot: Snapshot) -> nn.Module:
    if train.classes is None:
        return _regressor(train, store, tap)
    read, extractor = _reader(store, tap, train), store.extractor
    present, labels = np.unique(train.labels, return_inverse=True)
    head: LinearHead
    if grid := extractor.grids.get(tap):
        macs = extractor.tapped.plain_macs
        head = fit_strong(read, labels, len(present), grid, macs, extractor.device, seed, snapshot)
    else:
        order = seeded_order(train.ids, seed, "select")
        head = PROBES[probe](*fit_and_select(read, labels, order, extractor.device), len(present), seed, snapshot)
    classes = len(train.classes)
    # Together, the classes with no training sample get less probability than one sample would give them.
    return head.widened(present, classes, absent_logit=-np.log(len(train) * classes))


def _reader(store: FeatureStore, tap: int, source: Source) -> ReadFeatures:
    return lambda rows: store.read(tap, source.fingerprints[rows])


def _regressor(train: Source, store: FeatureStore, tap: int) -> nn.Module:
    # scikit-learn takes a second to import, and only regression needs it.
    from layerlens.heads.bayesian import fit_bayesian

    return fit_bayesian(store.read(tap, train.fingerprints).numpy(), train.labels)


def with_posteriors(heads: Sequence[nn.Module], train: Source) -> list[LinearHead]:
    """The heads, if each can be given a Laplace posterior."""
    linear = [head for head in heads if isinstance(head, LinearHead)]
    if train.classes is None:
        raise NotApplicable("it is for classifiers")
    if len(linear) < len(heads):
        raise NotApplicable("it needs every exit to end in a torch.nn.Linear of its own")
    if len(linear[0].bias) > MAX_CLASSES:
        raise NotApplicable(f"it is stored for at most {MAX_CLASSES:,} classes")
    if not len(train):
        raise NotApplicable("it needs the training samples, and the data had none of them")
    return linear


def fit_posterior(head: LinearHead, train: Source, store: FeatureStore, tap: int) -> LastLayer:
    blocks = Examples(_reader(store, tap, train), train.labels, np.arange(len(train)), head.mean.device, 0)
    return fit_laplace(head, (features for features, _ in blocks))
