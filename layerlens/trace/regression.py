"""RegressionTrace: the posterior of a Bayesian linear head at each layer."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from layerlens.files.access import digest
from layerlens.trace.base import BaseTrace
from layerlens.trace.folder.manifest import SAMPLES, read_part
from layerlens.trace.folder.predictions import read_predictions, tidy, write_predictions

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegressionTrace(BaseTrace):
    """`mean` and `variance` (layers, samples) describe the fitted function, and `noise` (layers,) is the
    variance of a target around it. A sample with no target has NaN in `targets`.
    `x` is each sample's input, where that is a single number."""

    TASK = "regression"

    targets: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    noise: np.ndarray
    x: np.ndarray | None = None

    def __repr__(self) -> str:
        return self._describe("numeric targets")

    @property
    def has_answer(self) -> np.ndarray:
        return ~np.isnan(self.targets)

    def predictions(self) -> "pd.DataFrame":
        """One row per sample and layer, as in RUN/predictions."""
        return tidy(self._key_columns(), self._per_layer()).to_pandas()

    def _fields_at(self, rows: np.ndarray) -> dict[str, Any]:
        fields = {"targets": self.targets[rows], "x": None if self.x is None else self.x[rows]}
        return super()._fields_at(rows) | fields | {name: values[:, rows] for name, values in self._per_layer().items()}

    def _per_layer(self) -> dict[str, np.ndarray]:
        return {"mean": self.mean, "variance": self.variance}

    def _key_columns(self) -> pa.Table:
        return super()._samples().append_column("target", pa.array(self.targets))

    def _samples(self) -> pa.Table:
        table = self._key_columns()
        return table if self.x is None else table.append_column("x", pa.array(self.x))

    def _write_outputs(self, folder: Path) -> tuple[dict[str, Any], str]:
        parts = write_predictions(folder, self._key_columns(), self._per_layer())
        checksum = digest(self.targets, self.mean, self.variance)
        return {"noise": self.noise.tolist(), "parts": {"predictions": parts}}, checksum

    @classmethod
    def open(cls, run: Path, manifest: dict[str, Any]) -> Self:
        samples = read_part(run, manifest, SAMPLES)
        mean, variance = read_predictions(
            run, manifest, samples["sample_id"], ("mean", "variance"), np.arange(len(samples))
        )
        return cls(
            **cls._stored_fields(run, manifest, samples),
            targets=samples["target"].to_numpy(),
            x=samples["x"].to_numpy() if "x" in samples.column_names else None,
            mean=mean,
            variance=variance,
            noise=np.array(manifest["noise"]),
        )
