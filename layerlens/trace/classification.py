"""Trace: the logits of a classifier at each layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from layerlens.analysis.softmax import Readings
from layerlens.trace.attachments import Baseline, Posterior, write_excerpts
from layerlens.trace.construction import logit_fields, prediction_fields
from layerlens.trace.copies import find_copies
from layerlens.trace.folder.logits import blocks_at
from layerlens.trace.folder.manifest import FOLDS, MANIFEST, SAMPLES, present_manifest, read_part
from layerlens.trace.folder.predictions import tidy
from layerlens.trace.outputs import Order
from layerlens.trace.persistence import stored_outputs, write_outputs
from layerlens.trace.predictors import TransformableTrace

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace(TransformableTrace):
    """Per-layer logits, with labels (-1 for none), ids, splits, costs and provenance.

    `raw` is False where the logits' level has been lost, as in log-probabilities.
    """

    TASK = "classification"

    # The start of a few samples' texts, by id, as `thumbnails` has a few pictures.
    excerpts: Callable[[], dict[str, str]] | None = None

    @classmethod
    def from_logits(
        cls,
        logits: Any,
        labels: Any = None,
        split: Any = None,
        cost: Any = None,
        *,
        layers: Any = None,
        classes: Any = None,
        ids: Any = None,
        groups: Any = None,
        metadata: Any = None,
        probabilities: bool = False,
        raw: bool = True,
        order: Order | None = None,
        seed: int = 0,
    ) -> "Trace":
        """A trace from NumPy arrays or torch tensors. The logits are not copied, so leave them unchanged.

        Parameters
        ----------
        logits : array of shape (layers, samples, classes)
            Or a list with one array per layer, or one layer's array. Samples may come first.
        labels : array of shape (samples,), optional
            Class numbers or names. A sample with no label has -1.
        split : str, or array of shape (samples,), optional
            `cal` for the samples that calibrate, and `test` for those that measure. By default, a seeded half each.
        cost : array of shape (layers,), or another trace's `costs`, optional
            The cumulative cost of reaching each layer. By default, layers count equally.
        layers, classes : sequence of str, optional
            Their names, in order.
        ids : array of shape (samples,), optional
            A distinct id for each sample. By default, its row.
        groups : array of shape (samples,), or the name of a column of `metadata`, optional
            Each sample's patient, video or the like. A group counts as one draw, and the default split keeps it whole.
        metadata : DataFrame or dict of columns, optional
            A row per sample, by which tables can be split.
        probabilities : bool
            The values are probabilities, not logits.
        raw : bool
            False declares log-probabilities, which are also recognised.
        order : str, optional
            `layers-first` or `samples-first`, where the number of labels cannot tell.
        seed : int
            Decides the default split.
        """
        about = {"split": split, "cost": cost, "layers": layers, "classes": classes, "ids": ids, "seed": seed}
        about |= {"groups": groups, "metadata": metadata}
        trace = cls(**logit_fields(logits, probabilities=probabilities, raw=raw, order=order, labels=labels, **about))
        for name in np.unique(trace.split):
            trace.readings(str(name))  # Broken logits are refused now, not in the middle of an analysis.
        return trace

    @classmethod
    def from_predictions(
        cls,
        prediction: Any,
        confidence: Any,
        labels: Any = None,
        split: Any = None,
        cost: Any = None,
        *,
        layers: Any = None,
        classes: Any = None,
        ids: Any = None,
        groups: Any = None,
        metadata: Any = None,
        order: Order | None = None,
        seed: int = 0,
    ) -> "Trace":
        """A trace with no logits. What needs logits is left out of its tables.

        Parameters
        ----------
        prediction : array of shape (layers, samples)
            The predicted classes, as numbers or names.
        confidence : array of shape (layers, samples)
            The probability of each predicted class.
        labels : array of shape (samples,), optional
            Class numbers or names. A sample with no label has -1.
        split : str, or array of shape (samples,), optional
            `cal` for the samples that calibrate, and `test` for those that measure. By default, a seeded half each.
        cost : array of shape (layers,), or another trace's `costs`, optional
            The cumulative cost of reaching each layer. By default, layers count equally.
        layers, classes : sequence of str, optional
            Their names, in order.
        ids : array of shape (samples,), optional
            A distinct id for each sample. By default, its row.
        groups : array of shape (samples,), or the name of a column of `metadata`, optional
            Each sample's patient, video or the like. A group counts as one draw, and the default split keeps it whole.
        metadata : DataFrame or dict of columns, optional
            A row per sample, by which tables can be split.
        order : str, optional
            `layers-first` or `samples-first`, where the number of labels cannot tell.
        seed : int
            Decides the default split.
        """
        about = {"split": split, "cost": cost, "layers": layers, "classes": classes, "ids": ids, "seed": seed}
        about |= {"groups": groups, "metadata": metadata}
        return cls(**prediction_fields(prediction, confidence, order=order, labels=labels, **about))

    def __repr__(self) -> str:
        return self._describe(f"{len(self.classes):,} classes")

    def predictions(self) -> "pd.DataFrame":
        """One row per sample and layer, as in RUN/predictions."""
        return tidy(self._key_columns(), self.readings()._asdict()).to_pandas()

    def corrupted(self) -> dict[str, "Trace"]:
        """The traces of corrupted `test` images through this run's heads, by corruption."""
        runs = sorted(found.parent for found in self.path.glob(f"corrupted/*/{MANIFEST}")) if self.path else []
        traces = {run.name: self.cached(run, partial(Trace.open, run, present_manifest(run))) for run in runs}
        return {name: trace for name, trace in traces.items() if trace.provenance["clean_trace"] == self.id}

    def out_of_fold(self) -> "Trace | None":
        """The training samples, as seen by probes that were fitted without them, if `extract --folds` has run.

        That trace has no logits. It calls all its samples `test`, since none of them fitted its own probes.
        """
        if self.path is None or not (self.path / FOLDS / MANIFEST).exists():
            return None
        manifest = present_manifest(self.path / FOLDS)
        if manifest["provenance"].get("clean_trace") != self.id:
            return None
        return self.cached((FOLDS, manifest["id"]), partial(Trace.open, self.path / FOLDS, manifest))

    def _copies(self) -> np.ndarray:
        """Where nobody has looked for them, as in a run of version 1, the readings show which logits to compare."""
        if self.copies is not None:
            return self.copies
        confidence = self.readings().confidence

        def outputs(rows: np.ndarray) -> np.ndarray:
            return (
                self.subset(np.isin(np.arange(len(self)), rows)).logits() if self.blocks else confidence[:, rows, None]
            )

        # The last digits of a reading depend on its place in a block.
        return find_copies(confidence.T.round(4), outputs, self.labels)

    def _fields_at(self, rows: np.ndarray) -> dict[str, Any]:
        def readings(split: str) -> Readings:
            return self.readings(split).take(np.flatnonzero(np.isin(self.rows(split), rows)))

        def posterior() -> Posterior:
            assert self.posterior
            whole = self.posterior()
            return replace(whole, variance=whole.variance[:, rows])

        def transform(logits: np.ndarray, within: np.ndarray) -> np.ndarray:
            assert self.transform
            return self.transform(logits, rows[within])

        return super()._fields_at(rows) | {
            "labels": self.labels[rows],
            "blocks": blocks_at(self.blocks, rows),
            "baseline": self.baseline and Baseline(self.baseline.prediction[rows], self.baseline.confidence[rows]),
            "posterior": self.posterior and posterior,
            "transform": self.transform and transform,
            "thumbnails": self.thumbnails and partial(_among, self.thumbnails, set(self.ids[rows].tolist())),
            "excerpts": self.excerpts and partial(_among, self.excerpts, set(self.ids[rows].tolist())),
            "known_readings": readings,
        }

    def _key_columns(self) -> pa.Table:
        return super()._samples().append_column("label", pa.array(self.labels))

    def _samples(self) -> pa.Table:
        table = self._key_columns()
        for name, values in vars(self.baseline).items() if self.baseline else ():
            table = table.append_column(f"baseline_{name}", pa.array(values))
        return table

    def _write_outputs(self, folder: Path) -> tuple[dict[str, Any], str]:
        is_read = self.known_readings is not None or ("readings", "test") in self._cache
        described, checksum = write_outputs(self, self._key_columns(), self.readings() if is_read else None, folder)
        if self.excerpts:
            write_excerpts(self.excerpts(), folder)
            described["has_excerpts"] = True
        return described, checksum

    @classmethod
    def open(cls, run: Path, manifest: dict[str, Any]) -> Self:
        samples = read_part(run, manifest, SAMPLES)
        fields = cls._stored_fields(run, manifest, samples)
        return cls(**fields, **stored_outputs(run, manifest, samples, fields["split"]))


def _among(read: Callable[[], dict[str, Any]], ids: set[str]) -> dict[str, Any]:
    return {name: preview for name, preview in read().items() if name in ids}
