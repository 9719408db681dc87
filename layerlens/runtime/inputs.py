"""The data that `predict` and `bench` are given, as batches for the model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerlens.data.batches import as_input, read_batches
from layerlens.data.images import Preprocessing
from layerlens.data.loaders import Batch, as_batch
from layerlens.data.locate import open_data
from layerlens.data.source import Source
from layerlens.data.texts import named_columns
from layerlens.devices import to_device
from layerlens.errors import LayerlensError
from layerlens.progress import note
from layerlens.runtime.model import EarlyExitModel

READ_TOGETHER = 32


def open_inputs(model: EarlyExitModel, data: str | Path, label: str | None, text: str | Sequence[str]) -> Source:
    """All of `data`, or its held-out part if it has `train` and `test`."""
    description = model.description
    if not description.preprocessing and not description.columns:
        raise LayerlensError("This run was made from a DataLoader, so give one here too, from Python.")
    chosen = named_columns(text)
    main, held_out = open_data(
        data, label=label, columns=description.columns, text=chosen if description.tokenizing else None
    )
    source = held_out or main
    wanted = "text" if description.tokenizing else "features" if description.columns else "images"
    if source.kind != wanted:
        raise LayerlensError(f"The model takes {wanted}, but {source.name} holds {source.kind}.")
    if description.tokenizing and (truncated := description.tokenizing.count(source)[1]):
        note(description.tokenizing.truncation_notice(truncated, len(source)))
    return source


def batches_of(model: EarlyExitModel, source: Source) -> Iterator[Batch]:
    together, tokenizing = max(READ_TOGETHER, model.batch_size), model.description.tokenizing
    if tokenizing:
        yield from map(as_batch, tokenizing.batches(source, together))
    else:
        preprocessing = model.description.preprocessing or Preprocessing()
        for batch in read_batches(source, preprocessing, together):
            yield Batch(
                (as_input(to_device(batch, model.device), source, preprocessing),), None, np.full(len(batch), np.nan)
            )


def as_given(batch: Batch, rows: slice = slice(None)) -> Any:
    """In the form that the model takes."""
    inputs = [tensor[rows] for tensor in batch.inputs]
    return dict(zip(batch.keywords, inputs, strict=True)) if batch.keywords else inputs
