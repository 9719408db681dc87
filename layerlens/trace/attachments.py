"""What extraction stores beside the logits. Each is read from disk only when it is used."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from safetensors.numpy import load_file, save_file

from layerlens.store.files import read_parquet, reading, replacing, write_parquet

THUMBNAILS = "thumbnails.parquet"
LAPLACE = "laplace.safetensors"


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
        with replacing(run / LAPLACE) as temporary:
            save_file({name: np.ascontiguousarray(array) for name, array in vars(self).items()}, temporary)

    @classmethod
    def read(cls, run: Path) -> "Posterior":
        with reading(run / LAPLACE):
            return cls(**load_file(run / LAPLACE))


def write_thumbnails(images: dict[str, bytes], run: Path) -> None:
    write_parquet(pa.table({"sample_id": list(images), "png": list(images.values())}), run / THUMBNAILS)


def read_thumbnails(run: Path) -> dict[str, bytes]:
    return dict(zip(*read_parquet(run / THUMBNAILS).to_pydict().values(), strict=True))
