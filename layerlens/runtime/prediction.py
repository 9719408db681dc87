"""`predict`: an early-exit model on files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from layerlens.data.batches import as_input, read_batches, without_unreadable
from layerlens.data.locate import open_data
from layerlens.data.source import Source
from layerlens.devices import to_device
from layerlens.errors import LayerlensError
from layerlens.progress import progress
from layerlens.runtime.model import EarlyExitModel

READ_TOGETHER = 32


def open_inputs(model: EarlyExitModel, data: str | Path, label: str | None) -> Source:
    """All of `data`, or its held-out part if it has `train` and `test`."""
    recorded = model.trace.provenance
    if not recorded["preprocessing"] and not recorded["columns"]:
        raise LayerlensError(
            "This run was made from a DataLoader, so call its model from Python: layerlens.runtime.load."
        )
    main, held_out = open_data(data, label=label, columns=recorded["columns"])
    source = held_out or main
    if source.kind != (wanted := "features" if recorded["columns"] else "images"):
        raise LayerlensError(f"The model takes {wanted}, but {source.name} holds {source.kind}.")
    return source


def inputs_of(model: EarlyExitModel, source: Source) -> Iterator[Tensor]:
    for batch in read_batches(source, model.preprocessing, max(READ_TOGETHER, model.batch_size or 0)):
        yield as_input(to_device(batch, model.device), source, model.preprocessing)


def predict(
    model: EarlyExitModel, data: str | Path, *, label: str | None = None, skip_unreadable: bool = False
) -> pd.DataFrame:
    """One row per sample, in input order. Labels in `data` are not used."""
    source, skipped = open_inputs(model, data, label), list[str]()
    if skip_unreadable:
        (source,), skipped = without_unreadable(source)

    def counted() -> Iterator[Tensor]:
        with progress("Predicting", len(source), "samples") as advance:
            for batch in inputs_of(model, source):
                yield batch
                advance(len(batch))

    prediction, confidence, layer = (column.numpy() for column in model.stream(counted()))
    names = {"class": np.array(model.classes)[prediction], "confidence": confidence, "layer": layer}
    frame = pd.DataFrame(
        {"sample_id": source.ids, "prediction": prediction, **names, "name": np.array(model.trace.layers)[layer]}
    )
    frame.attrs["skipped"] = skipped
    return frame
