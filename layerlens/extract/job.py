"""What one extraction is asked to do, with its model and data made ready."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from layerlens.data.corruptions import Corruption
from layerlens.extract.extractor import Extractor
from layerlens.extract.feeds import Feed
from layerlens.files.access import digest
from layerlens.files.weights import weights_hash
from layerlens.models.adapters.base import Adapter
from layerlens.models.staged import StagedModel
from layerlens.models.tapped import TappedModel
from layerlens.tabular.kept import Kept

# Rises whenever the same settings would give other features or splits.
FORMAT = 2


@dataclass(frozen=True)
class Job:
    """`classes` are the model's, in its order, if the user gave them. `classifier` is False to leave its own out."""

    adapter: Adapter
    tapped: TappedModel
    extractor: Extractor
    feed: Feed
    run: Path
    probe: str
    fit_to: str | None
    classifier: bool
    classes: list[str] | None
    corruptions: list[Corruption]
    precision: str
    batch_size: int
    seed: int
    kept: Kept
    folds: int | None
    previews: bool
    # The arguments with which `open_data` finds the samples again.
    read_with: dict[str, Any]

    @property
    def staged(self) -> StagedModel:
        return self.extractor.model

    @cached_property
    def feature_settings(self) -> dict[str, Any]:
        """What the cache key is made of: weights, taps, preprocessing and precision."""
        return {
            "format": FORMAT,
            "weights": weights_hash(self.tapped.entry.model),
            "taps": digest([asdict(site.tap) for site in self.tapped.sites]),
            "preprocessing": digest(self.feed.settings),
            "precision": self.precision,
        }

    @property
    def cache_key(self) -> str:
        return digest(self.feature_settings)

    @property
    def cache_folder(self) -> Path:
        return self.run / "features" / self.cache_key

    @property
    def reference_file(self) -> Path:
        return self.run / "heads" / f"check-{self.cache_key}.safetensors"
