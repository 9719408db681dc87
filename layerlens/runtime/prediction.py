"""`predict`: an early-exit model on files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from layerlens.data.batches import as_input, read_batches, without_unreadable
from layerlens.data.images import Preprocessing
from layerlens.data.locate import open_data
from layerlens.data.source import Source
from layerlens.devices import to_device
from layerlens.errors import LayerlensError
from layerlens.progress import progress
from layerlens.runtime.model import EarlyExitModel

READ_TOGETHER = 32


def open_inputs(model: EarlyExitModel, data: str | Path, label: str | None) -> Source:
    """All of `data`, or its held-out part if it has `train` and `test`."""
    description = model.description
    if not description.preprocessing and not description.columns:
        raise LayerlensError(
            "This run was made from a DataLoader, so call its model from Python: layerlens.runtime.load."
        )
    main, held_out = open_data(data, label=label, columns=description.columns)
    source = held_out or main
    if source.kind != (wanted := "features" if description.columns else "images"):
        raise LayerlensError(f"The model takes {wanted}, but {source.name} holds {source.kind}.")
    return source


def inputs_of(model: EarlyExitModel, source: Source) -> Iterator[Tensor]:
    preprocessing = model.description.preprocessing or Preprocessing()
    for batch in read_batches(source, preprocessing, max(READ_TOGETHER, model.batch_size)):
        yield as_input(to_device(batch, model.device), source, preprocessing)


def predict(
    model: EarlyExitModel, data: str | Path, *, label: str | None = None, skip_unreadable: bool = False
) -> pd.DataFrame:
    """Classify files. Returns one row per sample, in input order.

    Parameters
    ----------
    model : from `layerlens.runtime.load`.
    data : a path, in any form that `extract` takes. Of data with a training and a test part, the latter is used.
    label : the column of a table that holds the classes, if that is not evident. They are not used.
    skip_unreadable : leave out images that cannot be decoded, and list them in the result's `attrs["skipped"]`.
    """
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
        {"sample_id": source.ids, "prediction": prediction, **names, "name": np.array(model.layers)[layer]}
    )
    frame.attrs["skipped"] = skipped
    return frame
