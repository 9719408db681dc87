"""What extraction stores beside the logits. Each is read from disk only when it is used."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from layerlens.files.access import write_parquet
from layerlens.files.arrays import read_arrays, write_arrays
from layerlens.trace.folder.manifest import EXCERPTS, LAPLACE, THUMBNAILS, read_part


@dataclass(frozen=True)
class Baseline:
    """The model's own classifier, per sample."""

    prediction: np.ndarray
    confidence: np.ndarray


@dataclass(frozen=True)
class Posterior:
    """The Laplace approximation: phi' V phi (layers, samples), and L (layers, classes, classes)."""

    variance: np.ndarray
    factor: np.ndarray

    def write(self, run: Path) -> None:
        write_arrays(run / LAPLACE, vars(self))

    @classmethod
    def read(cls, run: Path) -> "Posterior":
        return cls(**read_arrays(run / LAPLACE))


def write_thumbnails(images: dict[str, bytes], run: Path) -> None:
    write_parquet(pa.table({"sample_id": list(images), "png": list(images.values())}), run / THUMBNAILS)


def read_thumbnails(run: Path, manifest: dict[str, Any]) -> dict[str, bytes]:
    return dict(zip(*read_part(run, manifest, THUMBNAILS).to_pydict().values(), strict=True))


def write_excerpts(texts: dict[str, str], run: Path) -> None:
    write_parquet(pa.table({"sample_id": list(texts), "text": list(texts.values())}), run / EXCERPTS)


def read_excerpts(run: Path, manifest: dict[str, Any]) -> dict[str, str]:
    return dict(zip(*read_part(run, manifest, EXCERPTS).to_pydict().values(), strict=True))
