"""An exported ONNX file: the names of its inputs and outputs, and what its metadata says."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from layerlens.data.images import Preprocessing
from layerlens.data.tokens import Tokenizing
from layerlens.engine import require_onnx
from layerlens.errors import LayerlensError
from layerlens.files.access import CHECKSUM, Damaged, digest, reading, require_checksum, require_known_version
from layerlens.models.signature import Input, Padding, Signature
from layerlens.planning.goals import Goal

KEY, FORMAT, VERSION = "layerlens", "layerlens-onnx", 1
AUDIT = "audit"
OUTPUTS = {
    "prediction": np.int64,
    "confidence": np.float32,
    "layer": np.int64,
    "full_prediction": np.int64,
    "full_confidence": np.float32,
}


@dataclass(frozen=True)
class Card:
    """`layers` has the name of each layer, and `exits` the layers that samples can leave at.

    `disagreement_bound` is the audit's. `trace` is the id of the run's trace. `batch_size` is what it was planned for.
    """

    promise: str
    goal: Goal
    precision: str
    classes: tuple[str, ...]
    layers: tuple[str, ...]
    exits: tuple[int, ...]
    inputs: tuple[Input, ...]
    padding: Padding | None
    pads: tuple[int, ...] | None
    preprocessing: Preprocessing | None
    tokenizing: Tokenizing | None
    columns: list[str] | None
    batch_size: int
    disagreement_bound: float
    trace: str

    @property
    def signature(self) -> Signature:
        return Signature(self.inputs, token_mask=self.padding, pads=self.pads)

    def attached_to(self, model: bytes) -> bytes:
        """Protocol buffers that follow each other read as one, so the model's own bytes can have a checksum."""
        require_onnx()
        from onnx import ModelProto, StringStringEntryProto

        stored = {"format": FORMAT, "version": VERSION, **asdict(self), "bytes": len(model), "crc": zlib.crc32(model)}
        stored = json.loads(json.dumps(stored))
        entry = StringStringEntryProto(key=KEY, value=json.dumps(stored | {CHECKSUM: digest(stored)}))
        return model + ModelProto(metadata_props=[entry]).SerializeToString()

    @classmethod
    def read(cls, content: bytes, path: Path) -> "Card":
        stored = _stored(content, path)
        require_known_version(stored["version"], VERSION, path)
        require_checksum(stored.pop(CHECKSUM, None), digest(stored), path)
        require_checksum(stored["crc"], zlib.crc32(memoryview(content)[: stored["bytes"]]), path)
        fields = {name: stored[name] for name in cls.__dataclass_fields__}
        fields |= {name: tuple(stored[name]) for name in ("classes", "layers", "exits")}
        fields["inputs"] = tuple(Input(**each) for each in stored["inputs"])
        fields["goal"] = Goal(**stored["goal"])
        fields["padding"] = stored["padding"] and Padding(**stored["padding"])
        fields["pads"] = stored["pads"] and tuple(stored["pads"])
        fields["preprocessing"] = stored["preprocessing"] and Preprocessing.from_config(stored["preprocessing"])
        if tokenizing := stored["tokenizing"]:
            fields["tokenizing"] = Tokenizing(**tokenizing | {"names": tuple(tokenizing["names"])})
        return cls(**fields)


def _stored(content: bytes, path: Path) -> dict[str, Any]:
    require_onnx()
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    try:
        entries = {entry.key: entry.value for entry in ModelProto.FromString(content).metadata_props}
    except DecodeError as error:
        raise Damaged(f"Cannot read {path}, which is damaged or is no ONNX file.") from error
    if KEY not in entries:
        raise LayerlensError(f"{path} was not written by `layerlens export`.")
    with reading(path):
        return json.loads(entries[KEY])
