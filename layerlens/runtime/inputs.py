"""The data that `predict` and `bench` are given, as batches for the model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerlens.data.batches import as_input, read_batches
from layerlens.data.images import Preprocessing
from layerlens.data.loaders import Batch, as_batch
from layerlens.data.locate import open_data
from layerlens.data.source import Source
from layerlens.data.texts import named_columns
from layerlens.devices import CPU, to_device
from layerlens.errors import LayerlensError
from layerlens.models.description import Description
from layerlens.progress import note
from layerlens.runtime.onnx_file import Card
from layerlens.runtime.serving import Serving

READ_TOGETHER = 32


def open_sources(
    description: Description | Card,
    data: str | Path,
    test: str | Path | None,
    label: str | None,
    text: str | Sequence[str],
) -> tuple[Source, Source | None]:
    """The main part of `data` and the held-out one, which must hold what the model takes."""
    if not description.preprocessing and not description.columns:
        raise LayerlensError("This run was made from a DataLoader, so give one here too, from Python.")
    chosen = named_columns(text) if description.tokenizing else None
    main, held_out = open_data(data, test, label=label, columns=description.columns, text=chosen)
    wanted = "text" if description.tokenizing else "features" if description.columns else "images"
    if main.kind != wanted:
        raise LayerlensError(f"The model takes {wanted}, but {main.name} holds {main.kind}.")
    return main, held_out


def open_inputs(model: Serving, data: str | Path, label: str | None, text: str | Sequence[str]) -> Source:
    """All of `data`, or its held-out part if it has `train` and `test`."""
    main, held_out = open_sources(model.description, data, None, label, text)
    source, tokenizing = held_out or main, model.description.tokenizing
    if tokenizing and (truncated := tokenizing.count(source)[1]):
        note(tokenizing.truncation_notice(truncated, len(source)))
    return source


def batches_of(model: Serving, source: Source) -> Iterator[Batch]:
    return read_inputs(model.description, source, max(READ_TOGETHER, model.batch_size), model.device)


def read_inputs(
    description: Description | Card, source: Source, batch_size: int, device: torch.device = CPU
) -> Iterator[Batch]:
    if description.tokenizing:
        yield from map(as_batch, description.tokenizing.batches(source, batch_size))
    else:
        preprocessing = description.preprocessing or Preprocessing()
        for batch in read_batches(source, preprocessing, batch_size):
            yield Batch((as_input(to_device(batch, device), source, preprocessing),), None, np.full(len(batch), np.nan))


def as_given(batch: Batch, rows: slice = slice(None)) -> Any:
    """In the form that the model takes."""
    inputs = [tensor[rows] for tensor in batch.inputs]
    return dict(zip(batch.keywords, inputs, strict=True)) if batch.keywords else inputs
