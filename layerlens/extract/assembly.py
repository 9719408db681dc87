"""Builds a lazy trace from cached features and heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerlens.analysis.parallel import spans
from layerlens.data.splits import Splits
from layerlens.extract.store import FeatureStore
from layerlens.store.logits import BLOCK_SAMPLES, blocks_over
from layerlens.trace import RegressionTrace, Trace
from layerlens.trace.arrays import as_split
from layerlens.trace.attachments import Baseline, Posterior
from layerlens.training.laplace import LastLayer


@dataclass(frozen=True)
class HeldOut:
    """The samples of a trace. `keys` are the fingerprints that their features are cached under."""

    ids: np.ndarray
    split: np.ndarray
    answers: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, splits: Splits, seed: int) -> "HeldOut":
        main, spare = splits.held_out, splits.reserve
        columns = [main.ids, as_split(None, main.ids, seed), main.labels, main.fingerprints]
        if spare:
            extra = ["reserve/" + spare.ids, np.full(len(spare), "cal"), spare.labels, spare.fingerprints]
            columns = list(map(np.concatenate, zip(columns, extra, strict=True)))
        return cls(*columns)


def classification_trace(
    samples: HeldOut,
    store: FeatureStore,
    heads: Sequence[nn.Module],
    last_layers: Sequence[LastLayer],
    has_baseline: bool,
    device: torch.device,
    **fields: Any,
) -> Trace:
    def logits(rows: np.ndarray) -> np.ndarray:
        return _through(heads, store, samples.keys[rows], device)

    def posterior() -> Posterior:
        variance = _through([layer.variance for layer in last_layers], store, samples.keys, device)
        return Posterior(variance, torch.stack([layer.factor for layer in last_layers]).numpy())

    own = store.read(len(heads), samples.keys).numpy() if has_baseline else None
    return Trace(
        ids=samples.ids,
        split=samples.split,
        labels=samples.answers,
        blocks=blocks_over(samples.split, len(heads) * len(fields["classes"]), logits),
        baseline=None if own is None else Baseline(own[:, 0].astype(np.int32), own[:, 1].astype(float)),
        posterior=posterior if last_layers else None,
        **fields,
    )


def regression_trace(samples: HeldOut, store: FeatureStore, heads: Sequence[Any], **fields: Any) -> RegressionTrace:
    mean, variance = np.moveaxis(_through(heads, store, samples.keys, torch.device("cpu")), -1, 0)
    noise = np.array([head.noise.item() for head in heads])
    return RegressionTrace(
        ids=samples.ids,
        split=samples.split,
        targets=samples.answers,
        mean=mean,
        variance=variance,
        noise=noise,
        **fields,
    )


@torch.no_grad()
def _through(
    functions: Sequence[Callable[[Tensor], Tensor]],
    store: FeatureStore,
    keys: np.ndarray,
    device: torch.device,
) -> np.ndarray:
    """Each tap's function of its features, stacked as (layers, samples, ...)."""
    layers = [
        torch.cat([function(store.read(tap, keys[rows]).to(device)).cpu() for rows in spans(len(keys), BLOCK_SAMPLES)])
        for tap, function in enumerate(functions)
    ]
    return torch.stack(layers).numpy()
