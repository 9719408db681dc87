"""An exported ONNX file, with the audit that the file has no state for."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerlens.analysis.parallel import spans
from layerlens.devices import CPU, choose_batch_size
from layerlens.engine import Feed, open_session
from layerlens.errors import LayerlensError, some
from layerlens.models.signature import Inputs, Signature
from layerlens.planning.audit import SHARE, Audit
from layerlens.runtime.onnx_file import AUDIT, Card
from layerlens.runtime.serving import Batch, Prediction, Serving

# A batch, and its samples' places in the stream.
Fed = tuple[np.ndarray, Feed]


def as_feed(signature: Signature, inputs: Inputs) -> Feed:
    return {name: tensor.cpu().contiguous().numpy() for name, tensor in zip(signature.names, inputs, strict=True)}


class OnnxModel(Serving):
    """Is called as the torch runtime's model is. `description` is the file's metadata."""

    description: Card

    def __init__(self, model: bytes, card: Card, batch_size: int | None = None, audit: float = SHARE) -> None:
        self.description, self.classes, self.layers = card, card.classes, card.layers
        self.batch_size = choose_batch_size(card.batch_size if batch_size is None else batch_size, CPU, 1)
        can_differ = card.exits != (len(card.layers) - 1,)
        self.audit = Audit(card.disagreement_bound, audit) if audit and can_differ else None
        self._session = open_session(model)

    __call__ = Serving.forward

    @property
    def device(self) -> torch.device:
        return CPU

    def _by_name(self, inputs: Sequence[Any]) -> dict[str, Any]:
        names = self.description.signature.names
        if len(inputs) > len(names):
            raise LayerlensError(f"The file takes the inputs {some(names)}, but got {len(inputs)} tensors.")
        return dict(zip(names, inputs, strict=False))

    def stream(self, batches: Iterable[Batch]) -> Prediction:
        """Run many batches. Texts of like length are run together."""
        return self.run(self.feeds(batches))

    def feeds(self, batches: Iterable[Batch]) -> Iterator[Fed]:
        """The batches, checked and divided as the file is given them."""
        signature = self.description.signature
        for positions, inputs in self._grouped(batches):
            for rows in spans(len(positions), self.batch_size):
                part = tuple(tensor[rows] for tensor in inputs)
                yield positions[rows], as_feed(signature, signature.trimmed(part) if signature.pads else part)

    def run(self, feeds: Iterable[Fed]) -> Prediction:
        nothing = np.empty(0, np.int64)
        parts = [(nothing, nothing, nothing.astype(float), nothing)]
        parts += [(positions, *self._answers(feed, len(positions))) for positions, feed in feeds]
        position, *columns = map(np.concatenate, zip(*parts, strict=True))
        if len(broken := position[np.isnan(columns[1])]):
            raise LayerlensError(f"The model gave NaN for input {broken[0]}. Check that sample.")
        return Prediction(*(torch.from_numpy(column[position.argsort()]) for column in columns))

    def _answers(self, feed: Feed, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        has_fallen_back = self.audit is not None and self.audit.fallen_back
        if self.audit is None or not (picked := self.audit.pick(count)).any():
            return self._session.run(None, feed)[:3]
        prediction, confidence, layer, full, full_confidence = self._session.run(None, feed | {AUDIT: picked})
        self.audit.observe((prediction != full)[picked])
        if has_fallen_back and picked.all():
            return full, full_confidence, np.full(count, len(self.layers) - 1)
        return prediction, confidence, layer


def load_onnx(file: str | Path, *, batch_size: int | None = None, audit: float = SHARE) -> OnnxModel:
    """A file from `layerlens export`, ready to be called from any thread. It needs no run.

    Parameters
    ----------
    file : the ONNX file.
    batch_size : the most samples that it is given at once. By default the size that it was planned for.
    audit : the share of samples that also run to the end, to check the policy against the full model. 0 turns it off.
    """
    path = Path(file).expanduser()
    if not path.is_file():
        raise LayerlensError(f"There is no file at {path}. Make one with `layerlens export`.")
    content = path.read_bytes()
    return OnnxModel(content, Card.read(content, path), batch_size, audit)
