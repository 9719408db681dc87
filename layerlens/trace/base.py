"""What classification and regression traces share: samples, layers, costs, provenance, saving."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pyarrow as pa

from layerlens.analysis.costs import Costs
from layerlens.display import html_card
from layerlens.errors import LayerlensError, NotApplicable, require_choice
from layerlens.files.access import digest, write_parquet
from layerlens.trace.folder.logits import SPLITS
from layerlens.trace.folder.manifest import SAMPLES, present_manifest
from layerlens.trace.folder.runs import writing_run

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BaseTrace(ABC):
    """`ids` and `split` hold one value per sample. `times` are measured seconds, where a run has them.

    `lengths` are tokens per sample, where samples differ in size. Mean costs then weigh each sample by its length.
    """

    TASK: ClassVar[str]

    ids: np.ndarray
    split: np.ndarray
    layers: tuple[str, ...]
    costs: Costs
    times: Costs | None = None
    lengths: np.ndarray | None = None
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

    def lengths_in(self, split: str | None = None) -> np.ndarray | None:
        """The lengths of the samples of `cal`, of `test`, or of both, if the trace has lengths."""
        return None if self.lengths is None else self.lengths[self.rows(split)]

    def costs_in(self, unit: str | None = None) -> Costs:
        """The measured times, unless the trace has none or `unit` asks for its other costs."""
        return self.times if self.times and unit in (None, "time", self.times.unit) else self.costs

    def relative_costs(self, evaluated: tuple[int, ...] | None = None) -> np.ndarray:
        """The cost of leaving at each exit, as a fraction of the plain model's."""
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

        return {
            "ids": samples["sample_id"].to_numpy(),
            "split": samples["split"].to_numpy().astype(str),
            "layers": tuple(manifest["layers"]),
            "costs": costs(manifest["costs"]),
            "times": manifest["times"] and costs(manifest["times"]),
            "lengths": samples["length"].to_numpy() if "length" in samples.column_names else None,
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
