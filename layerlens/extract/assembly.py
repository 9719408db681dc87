"""Builds lazy traces from cached features and fitted heads."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerlens.analysis.parallel import spans
from layerlens.data.corruptions import Corruption
from layerlens.errors import NotApplicable
from layerlens.extract.feeds import thumbnails
from layerlens.extract.fits import Fits
from layerlens.extract.fitting import BAYESIAN, OWN_EXITS
from layerlens.extract.labelling import exits_are_raw
from layerlens.extract.selection import Selection
from layerlens.files.access import digest
from layerlens.files.weights import weights_hash
from layerlens.heads.laplace import LastLayer
from layerlens.trace import BaseTrace, RegressionTrace, Trace
from layerlens.trace.attachments import Baseline, Posterior
from layerlens.trace.folder.logits import BLOCK_SAMPLES, blocks_over

GRID_SAMPLES = 256


class Assembler:
    def __init__(self, samples: Selection, fits: Fits) -> None:
        self.samples, self.fits, self.store = samples, fits, fits.store
        self.extractor, self.tapped = fits.store.extractor, fits.store.extractor.tapped

    def clean(self, provenance: dict[str, Any]) -> Trace | RegressionTrace:
        held_out, fits = self.samples.splits.held_out, self.fits
        provenance = provenance | {"probe": fits.probe, "heads": weights_hash(nn.ModuleList(fits.heads))}
        fields: dict[str, Any] = {"layers": self.tapped.names, "costs": self.tapped.costs(fits.heads)}
        fields["resume_key"] = digest(fits.fitted_on, provenance["heads"])
        if fits.probe == BAYESIAN:
            is_number = held_out.kind == "features" and self.tapped.example[0].shape[1] == 1
            x = np.concatenate(list(held_out.records())) if is_number else None
            return self._regression(x=x, provenance=provenance, **fields)
        if isinstance(fits.last_layers, NotApplicable):
            provenance["no_laplace"] = str(fits.last_layers)
        if held_out.kind == "images":
            fields["thumbnails"] = partial(thumbnails, self.samples.tested(), self.samples.seed)
        return self._classification(self.samples.keys, provenance=provenance, **fields)

    def corrupted(self, clean: BaseTrace, corruption: Corruption) -> Trace:
        provenance = clean.provenance | {"corruption": asdict(corruption), "clean_trace": clean.id}
        fields: dict[str, Any] = {"layers": clean.layers, "costs": clean.costs, "resume_key": clean.id}
        return self._classification(self.samples.keys_under(corruption), provenance=provenance, **fields)

    def _classification(self, keys: np.ndarray, **fields: Any) -> Trace:
        samples, heads, last_layers = self.samples, self.fits.fast_heads, self.fits.last_layers
        classes = samples.splits.held_out.classes or ()

        def posterior(layers: list[LastLayer]) -> Posterior:
            variance = self._through([layer.variance for layer in layers], keys)
            return Posterior(variance, torch.stack([layer.factor for layer in layers]).numpy())

        own = self.store.read(len(heads), keys).numpy() if samples.own_classes and self.extractor.classifies else None
        return Trace(
            ids=samples.ids,
            split=samples.split,
            labels=samples.answers,
            classes=classes,
            blocks=blocks_over(samples.split, len(heads), len(classes), lambda rows: self._through(heads, keys[rows])),
            raw=self.fits.probe != OWN_EXITS or exits_are_raw(self.tapped.outputs),
            baseline=None if own is None else Baseline(own[:, 0].astype(np.int32), own[:, 1].astype(float)),
            posterior=partial(posterior, last_layers) if isinstance(last_layers, list) else None,
            **fields,
        )

    def _regression(self, **fields: Any) -> RegressionTrace:
        samples = self.samples
        mean, variance = np.moveaxis(self._through(self.fits.heads, samples.keys), -1, 0)
        noise = np.array([head.get_buffer("noise").item() for head in self.fits.heads])
        fields |= {"mean": mean, "variance": variance, "noise": noise}
        return RegressionTrace(ids=samples.ids, split=samples.split, targets=samples.answers, **fields)

    @torch.no_grad()
    def _through(self, functions: Sequence[Callable[[Tensor], Tensor]], keys: np.ndarray) -> np.ndarray:
        """Each tap's function of its features, stacked as (layers, samples, ...)."""

        def of_tap(tap: int) -> Tensor:
            step = GRID_SAMPLES if tap in self.extractor.grids else BLOCK_SAMPLES
            blocks = (self.store.read(tap, keys[rows]).to(self.fits.device) for rows in spans(len(keys), step))
            return torch.cat([functions[tap](block).cpu() for block in blocks])

        return torch.stack([of_tap(tap) for tap in range(len(functions))]).numpy()
