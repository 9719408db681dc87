"""The heads and posteriors of one extraction. The ranks take the taps in turn, and each fit is saved as it goes."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from layerlens.data.source import Source
from layerlens.errors import NotApplicable
from layerlens.extract.fitting import BAYESIAN, OWN_EXITS, fit_head, fit_posterior, with_posteriors
from layerlens.extract.store import FeatureStore
from layerlens.files.access import Damaged
from layerlens.files.arrays import write_arrays
from layerlens.files.tensors import read_own_tensors
from layerlens.heads.files import heads_file, load_heads, save_heads, save_whiteners
from layerlens.heads.laplace import LastLayer
from layerlens.models.exits import for_inference
from layerlens.progress import progress
from layerlens.training.resuming import Snapshot


def discard_unfinished_fits(cache: Path) -> None:
    for folder in cache.glob("fits-*"):
        shutil.rmtree(folder)


class Fits:
    """`fitted_on` is a hash of all that the heads depend on. Every rank must make one, at the same point."""

    def __init__(self, run: Path, probe: str, train: Source, store: FeatureStore, seed: int, fitted_on: str) -> None:
        self.run, self.probe, self.train, self.store, self.seed = run, probe, train, store, seed
        self.fitted_on, self.ranks = fitted_on, store.ranks
        self._unfinished = store.folder / f"fits-{probe}-{fitted_on}"
        # Bayesian heads are float64, which MPS lacks.
        self.device = torch.device("cpu") if probe == BAYESIAN else store.extractor.device
        stored = self._stored_heads()
        self.heads = [
            head.to(self.device) for head in (stored if self.ranks.agree(bool(stored)) else self._new_heads())
        ]
        self.fast_heads = [for_inference(head) for head in self.heads]
        self.last_layers = self._last_layers()

    def _stored_heads(self) -> list[nn.Module]:
        with suppress(Damaged):
            heads, fitted_on = load_heads(heads_file(self.run, self.probe))
            return heads if fitted_on == self.fitted_on else []
        return []

    def _new_heads(self) -> list[nn.Module]:
        def fit(tap: int, file: Path) -> None:
            snapshot = Snapshot(file.with_name(f"snapshot-{tap}"))
            save_heads([fit_head(self.probe, self.train, self.store, tap, self.seed, snapshot)], file, self.fitted_on)
            snapshot.discard()

        if self.probe == OWN_EXITS:
            heads = self.store.extractor.tapped.own_heads()
        else:
            heads = [load_heads(file)[0][0] for file in self._for_each_tap("heads", fit)]
        if self.ranks.leads:
            save_heads(heads, heads_file(self.run, self.probe), self.fitted_on)
        return heads

    def _last_layers(self) -> list[LastLayer] | NotApplicable:
        def fit(tap: int, file: Path) -> None:
            layer = fit_posterior(heads[tap], self.train, self.store, tap)
            write_arrays(file, {"whitener": layer.whitener, "factor": layer.factor})

        try:
            heads = with_posteriors(self.fast_heads, self.train)
        except NotApplicable as reason:
            return reason
        stored = zip(heads, map(read_own_tensors, self._for_each_tap("posteriors", fit)), strict=True)
        layers = [LastLayer(head, found["whitener"].to(self.device), found["factor"]) for head, found in stored]
        if self.ranks.leads:
            save_whiteners([layer.whitener for layer in layers], self.run, self.probe)
        return layers

    def _for_each_tap(self, what: str, fit: Callable[[int, Path], None]) -> list[Path]:
        """Each tap's file, once `fit` has written those that are missing."""
        files = [self._unfinished / f"{what}-{tap}.safetensors" for tap in range(len(self.store.extractor.tapped.taps))]
        mine = self.ranks.agree([tap for tap, file in enumerate(files) if not file.exists()])[self.ranks.turns]
        with progress(f"Fitting {what}", len(mine), what) as advance:
            for tap in mine:
                fit(tap, files[tap])
                advance(1)
        self.ranks.wait()
        return files
