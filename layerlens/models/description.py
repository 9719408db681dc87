"""RUN/heads/description.json: all that is needed to build a run's staged model again, and to check it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from layerlens.data.images import Preprocessing
from layerlens.data.tokens import Tokenizing
from layerlens.errors import LayerlensError
from layerlens.files.access import read_document, write_document
from layerlens.models.adapters.base import Origin
from layerlens.models.entry import Tap
from layerlens.models.exits import Site
from layerlens.models.layouts import Layout
from layerlens.models.signature import Input, Padding, Signature, TokenMask

FORMAT, VERSION = "layerlens-model", 1
OWN_FUNCTION = "token_mask"


def description_file(run: Path) -> Path:
    return run / "heads" / "description.json"


@dataclass(frozen=True)
class Description:
    """`weights` and `heads` are hashes, and `trace` is the id of the trace that they made.

    `sites` has one entry per head of `probe`. The first `layers` are the trace's; one more is the model's classifier.
    `reference` names the file of reference outputs. Data comes as images, as a table's `columns`, or as tensors.
    """

    origin: Origin | None
    weights: str
    signature: Signature
    preprocessing: Preprocessing | None
    tokenizing: Tokenizing | None
    columns: list[str] | None
    precision: str
    activation_bytes: int
    sites: list[Site]
    layers: int
    classes: tuple[str, ...]
    probe: str
    heads: str
    reference: str
    why_whole: str | None
    trace: str

    def write(self, run: Path) -> None:
        mask = self.signature.token_mask
        stored = asdict(replace(self, signature=replace(self.signature, token_mask=None)))
        stored["signature"]["token_mask"] = asdict(mask) if isinstance(mask, Padding) else mask and OWN_FUNCTION
        write_document(stored, description_file(run), FORMAT, VERSION)

    @classmethod
    def read(cls, run: Path, token_mask: TokenMask | None = None) -> "Description":
        stored = read_document(description_file(run), FORMAT, VERSION)
        fields = {name: stored[name] for name in cls.__dataclass_fields__}
        fields["origin"] = stored["origin"] and Origin(**stored["origin"])
        fields["signature"] = _signature(stored["signature"], token_mask)
        fields["preprocessing"] = stored["preprocessing"] and Preprocessing.from_config(stored["preprocessing"])
        fields["tokenizing"] = stored["tokenizing"] and Tokenizing(**_with_tuples(stored["tokenizing"]))
        fields["sites"] = [
            Site(site["name"], Tap(**_with_tuples(site["tap"])), Layout(**_with_tuples(site["layout"])))
            for site in stored["sites"]
        ]
        fields["classes"] = tuple(stored["classes"])
        return cls(**fields)


def _signature(stored: dict[str, Any], token_mask: TokenMask | None) -> Signature:
    if stored["token_mask"] == OWN_FUNCTION and token_mask is None:
        raise LayerlensError("This run was made with token_mask=. Pass the same function here.")
    inputs = tuple(Input(**each) for each in stored["inputs"])
    mask = token_mask or (stored["token_mask"] and Padding(**stored["token_mask"]))
    pads = stored["pads"] and tuple(stored["pads"])
    return Signature(inputs, stored["by_name"], mask, stored["options"], stored["output"], pads)


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
