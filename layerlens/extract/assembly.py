"""Builds lazy traces from cached features, with heads that it fits or finds in the run."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerlens.analysis.parallel import spans
from layerlens.data.corruptions import Corruption
from layerlens.errors import NotApplicable
from layerlens.extract.feeds import thumbnails
from layerlens.extract.fitting import BAYESIAN, OWN_EXITS, fit_heads, fit_posteriors
from layerlens.extract.labelling import exits_are_raw
from layerlens.extract.selection import Selection
from layerlens.extract.store import FeatureStore
from layerlens.networks.entry import Inputs
from layerlens.networks.exits import for_inference
from layerlens.networks.heads import heads_file, load_heads, save_heads, save_whiteners
from layerlens.networks.weights import weights_hash
from layerlens.store.logits import BLOCK_SAMPLES, blocks_over
from layerlens.trace import RegressionTrace, Trace
from layerlens.trace.attachments import Baseline, Posterior
from layerlens.training.laplace import LastLayer

GRID_SAMPLES = 256


class Assembler:
    """`fitted_on` is a hash of all that the heads depend on."""

    def __init__(self, run: Path, probe: str, samples: Selection, store: FeatureStore, fitted_on: str) -> None:
        self.run, self.probe, self.samples, self.store, self.fitted_on = run, probe, samples, store, fitted_on
        self.extractor, self.tapped = store.extractor, store.extractor.tapped
        # Bayesian heads are float64, which MPS lacks.
        self.device = torch.device("cpu") if probe == BAYESIAN else self.extractor.device

    @cached_property
    def heads(self) -> list[nn.Module]:
        path = heads_file(self.run, self.probe)
        if path.exists() and (stored := load_heads(path))[1] == self.fitted_on:
            return [head.to(self.device) for head in stored[0]]
        train, seed = self.samples.splits.train, self.samples.seed
        heads = self.tapped.own_heads() if self.probe == OWN_EXITS else fit_heads(self.probe, train, self.store, seed)
        save_heads(heads, path, self.fitted_on)
        return heads

    @cached_property
    def _fast_heads(self) -> list[nn.Module]:
        return [for_inference(head) for head in self.heads]

    @cached_property
    def _last_layers(self) -> list[LastLayer] | NotApplicable:
        try:
            last_layers = fit_posteriors(self._fast_heads, self.samples.splits.train, self.store)
        except NotApplicable as reason:
            return reason
        save_whiteners([layer.whitener for layer in last_layers], self.run, self.probe)
        return last_layers

    def clean(self, batch: Inputs, provenance: dict[str, Any]) -> Trace | RegressionTrace:
        """`batch` is what the stages are timed on."""
        held_out, costs = self.samples.splits.held_out, self.tapped.costs(self.heads)
        times = self.extractor.time(batch, self.heads) if self.device == self.extractor.device else None
        provenance = provenance | {"probe": self.probe, "heads": weights_hash(nn.ModuleList(self.heads))}
        fields: dict[str, Any] = {"layers": self.tapped.names, "costs": costs, "times": times}
        if self.probe == BAYESIAN:
            is_number = held_out.kind == "features" and self.tapped.example[0].shape[1] == 1
            x = np.concatenate(list(held_out.records())) if is_number else None
            return self._regression(x=x, provenance=provenance, **fields)
        if isinstance(self._last_layers, NotApplicable):
            provenance["no_laplace"] = str(self._last_layers)
        if held_out.kind == "images":
            fields["thumbnails"] = partial(thumbnails, self.samples.tested(), self.samples.seed)
        return self._classification(self.samples.keys, provenance=provenance, **fields)

    def corrupted(self, clean: Trace, corruption: Corruption) -> Trace:
        provenance = clean.provenance | {"corruption": asdict(corruption), "clean_trace": clean.id}
        fields: dict[str, Any] = {"layers": clean.layers, "costs": clean.costs, "times": clean.times}
        return self._classification(self.samples.keys_under(corruption), provenance=provenance, **fields)

    def _classification(self, keys: np.ndarray, **fields: Any) -> Trace:
        samples, heads, last_layers = self.samples, self._fast_heads, self._last_layers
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
            blocks=blocks_over(samples.split, len(heads) * len(classes), lambda rows: self._through(heads, keys[rows])),
            raw=self.probe != OWN_EXITS or exits_are_raw(self.tapped.outputs),
            baseline=None if own is None else Baseline(own[:, 0].astype(np.int32), own[:, 1].astype(float)),
            posterior=partial(posterior, last_layers) if isinstance(last_layers, list) else None,
            **fields,
        )

    def _regression(self, **fields: Any) -> RegressionTrace:
        samples = self.samples
        mean, variance = np.moveaxis(self._through(self.heads, samples.keys), -1, 0)
        noise = np.array([head.get_buffer("noise").item() for head in self.heads])
        fields |= {"mean": mean, "variance": variance, "noise": noise}
        return RegressionTrace(ids=samples.ids, split=samples.split, targets=samples.answers, **fields)

    @torch.no_grad()
    def _through(self, functions: Sequence[Callable[[Tensor], Tensor]], keys: np.ndarray) -> np.ndarray:
        """Each tap's function of its features, stacked as (layers, samples, ...)."""

        def of_tap(tap: int) -> Tensor:
            step = GRID_SAMPLES if tap in self.extractor.grids else BLOCK_SAMPLES
            blocks = (self.store.read(tap, keys[rows]).to(self.device) for rows in spans(len(keys), step))
            return torch.cat([functions[tap](block).cpu() for block in blocks])

        return torch.stack([of_tap(tap) for tap in range(len(functions))]).numpy()
