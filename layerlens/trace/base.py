"""What classification and regression traces share: samples, layers, costs, provenance, saving."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from layerlens.analysis.costs import Costs
from layerlens.analysis.inputs import as_column
from layerlens.display import html_card
from layerlens.errors import LayerlensError, NotApplicable, require_choice
from layerlens.files.access import digest, write_parquet
from layerlens.trace.folder.logits import SPLITS
from layerlens.trace.folder.manifest import SAMPLES, present_manifest
from layerlens.trace.folder.runs import writing_run
from layerlens.trace.groups import units_of
from layerlens.trace.metadata import stored_metadata, with_metadata

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BaseTrace(ABC):
    """`ids` and `split` hold one value per sample. `times` are measured seconds, where a run has them.

    `lengths` are tokens per sample, where samples differ in size. Mean costs then weigh each sample by its length.
    `groups` names each sample's patient, video or the like, and `metadata` has a row of the user's columns for each.
    `copies` is equal for samples with the same content, and None where that has not been looked into.
    """

    TASK: ClassVar[str]

    ids: np.ndarray
    split: np.ndarray
    layers: tuple[str, ...]
    costs: Costs
    times: Costs | None = None
    lengths: np.ndarray | None = None
    groups: np.ndarray | None = None
    metadata: pd.DataFrame | None = None
    copies: np.ndarray | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None
    id: str | None = None
    # Stands for the content before it has been read, so that an interrupted save can go on from where it was.
    resume_key: str | None = None
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.lengths is not None and (self.lengths.shape != (len(self),) or not (self.lengths > 0).all()):
            raise LayerlensError(f"`lengths` must hold one number above 0 for each of the {len(self):,} samples.")

    def __len__(self) -> int:
        return len(self.ids)

    @property
    @abstractmethod
    def has_answer(self) -> np.ndarray:
        """Which samples have a label or target."""

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def rows(self, split: str | None = None, *, labelled: bool = False) -> np.ndarray:
        """The row numbers of `cal`, of `test`, or of both."""
        if split is not None:
            require_choice("split", split, SPLITS)
        chosen = np.ones(len(self), bool) if split is None else self.cached(split, lambda: self.split == split)
        return np.flatnonzero(chosen & self.has_answer if labelled else chosen)

    def required_rows(self, split: str, *, labelled: bool = False) -> np.ndarray:
        if not len(rows := self.rows(split, labelled=labelled)):
            raise NotApplicable(f"the trace has no {'labelled ' if labelled else ''}`{split}` samples")
        return rows

    def units(self) -> np.ndarray:
        """A number from 0 for each sample, equal for samples that are one independent draw.

        Those are the samples of one group, and the copies of one sample.
        """
        return self.cached("units", lambda: units_of(len(self), self.groups, self._copies()))

    def _copies(self) -> np.ndarray | None:
        return self.copies

    def subset(self, mask: Any) -> Self:
        """The trace of some of the samples, each in the split that it has here.

        Whatever is fitted on it, such as temperatures, is fitted on its own `cal` samples.

        Parameters
        ----------
        mask : boolean array of shape (samples,)
            True for the samples to keep, as in `trace.metadata["site"] == "north"`.
        """
        mask = as_column(mask, len(self), "the mask")
        if mask.dtype != bool:
            raise LayerlensError(f"Expected the mask to be True or False for each sample, but it holds {mask.dtype}.")
        if not mask.any():
            raise LayerlensError("The mask keeps no sample.")
        return replace(self, path=None, id=None, resume_key=None, **self._fields_at(np.flatnonzero(mask)))

    def _fields_at(self, rows: np.ndarray) -> dict[str, Any]:
        """The fields that hold something per sample, for these ascending rows."""
        arrays = {name: getattr(self, name) for name in ("ids", "split", "lengths", "groups", "copies")}
        metadata = None if self.metadata is None else self.metadata.iloc[rows].reset_index(drop=True)
        return {name: array[rows] for name, array in arrays.items() if array is not None} | {"metadata": metadata}

    def lengths_in(self, split: str | None = None) -> np.ndarray | None:
        """The lengths of the samples of `cal`, of `test`, or of both, if the trace has lengths."""
        return None if self.lengths is None else self.lengths[self.rows(split)]

    def costs_in(self, unit: str | None = None) -> Costs:
        """The measured times, unless the trace has none or `unit` asks for its other costs."""
        return self.times if self.times and unit in (None, "time", self.times.unit) else self.costs

    def relative_costs(self, evaluated: tuple[int, ...] | None = None) -> np.ndarray:
        """The cost of leaving at each exit, as a fraction of the full model's."""
        return self.costs.at_exits(evaluated) / self.costs.plain

    def save(self, run: str | Path, *, overwrite: bool = False) -> Self:
        """Write the trace to a run folder, and return it as read from there.

        Parameters
        ----------
        run : str or Path
            The folder, which is made if need be.
        overwrite : bool
            Replace another trace in it, and discard that one's tables and figures.
        """
        with writing_run(Path(run).expanduser(), "import", overwrite) as writer:
            writer.begin({})
            manifest = self.stage(staging := writer.staging(self.resume_key))
            if writer.present:
                writer.require_same({"content": writer.present["id"]}, {"content": manifest["id"]})
                if writer.present["id"] == manifest["id"]:
                    manifest["settings"] = writer.present["settings"]
            writer.commit(staging, manifest)
            return self.open(writer.run, present_manifest(writer.run))

    def stage(self, folder: Path) -> dict[str, Any]:
        """Write the files into a staging folder, and return their manifest."""
        samples, content = self._samples(), [self.ids.tolist(), self.split == "cal"]
        if self.lengths is not None:
            samples = samples.append_column("length", pa.array(self.lengths))
            content.append(self.lengths.tolist())
        if self.groups is not None:
            samples = samples.append_column("group", pa.array(self.groups))
            content.append(self.groups.tolist())
        if self.metadata is not None:
            samples = with_metadata(samples, self.metadata)
            content.append(self.metadata.to_csv(index=False, lineterminator="\n"))
        if self.copies is not None and not np.array_equal(self.copies, np.arange(len(self))):
            samples = samples.append_column("content", pa.array(self.copies))
        write_parquet(samples, folder / SAMPLES)
        described, checksum = self._write_outputs(folder)
        crcs = described.pop("crcs", {})
        for file in sorted([*folder.glob("*.parquet"), *folder.glob("predictions/*.parquet")]):
            crcs[file.relative_to(folder).as_posix()] = zlib.crc32(file.read_bytes())
        described |= {"task": self.TASK, "layers": self.layers, "costs": asdict(self.costs)}
        identity = digest(described, checksum, *content)
        times = self.times and asdict(self.times)
        written = {"layerlens": version("layerlens"), **self.provenance}
        return {
            "id": identity,
            "samples": len(self),
            **described,
            "times": times,
            "knows_copies": self.copies is not None,
            "provenance": written,
            "settings": {},
            "crcs": crcs,
        }

    def _samples(self) -> pa.Table:
        return pa.table({"sample_id": self.ids, "split": pa.array(SPLITS).take((self.split == "test").astype(int))})

    @abstractmethod
    def _write_outputs(self, folder: Path) -> tuple[dict[str, Any], str]:
        """Returns what the manifest must say about the outputs, and a checksum of them."""

    @classmethod
    @abstractmethod
    def open(cls, run: Path, manifest: dict[str, Any]) -> Self: ...

    @staticmethod
    def _stored_fields(run: Path, manifest: dict[str, Any], samples: pa.Table) -> dict[str, Any]:
        def costs(stored: dict[str, Any]) -> Costs:
            return Costs(tuple(stored["stages"]), tuple(stored["heads"]), stored["plain"], stored["unit"])

        def optional(name: str) -> np.ndarray | None:
            return samples[name].to_numpy() if name in samples.column_names else None

        copies = optional("content")
        return {
            "ids": samples["sample_id"].to_numpy(),
            "split": samples["split"].to_numpy().astype(str),
            "layers": tuple(manifest["layers"]),
            "costs": costs(manifest["costs"]),
            "times": manifest["times"] and costs(manifest["times"]),
            "lengths": optional("length"),
            "groups": optional("group"),
            "metadata": stored_metadata(samples),
            "copies": np.arange(len(samples)) if copies is None and manifest.get("knows_copies") else copies,
            "provenance": manifest["provenance"],
            "path": run,
            "id": manifest["id"],
        }

    def _repr_html_(self) -> str:
        rows = zip(self.layers, self.relative_costs(), strict=True)
        cells = ((layer, name, f"{cost:.1%}") for layer, (name, cost) in enumerate(rows))
        return html_card(repr(self)[1:-1], ("layer", "name", "cost"), cells)

    def _describe(self, outputs: str) -> str:
        counts = " + ".join(f"{len(self.rows(split)):,} {split}" for split in SPLITS)
        where = f", at {self.path}" if self.path else ""
        return f"<{type(self).__name__}: {len(self.layers)} layers, {counts} samples, {outputs}{where}>"
