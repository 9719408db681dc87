"""`predict`: an early-exit model on files or a loader."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerlens.data.batches import without_unreadable
from layerlens.data.loaders import Loader, as_batch
from layerlens.progress import progress
from layerlens.runtime.inputs import as_given, batches_of, open_inputs
from layerlens.runtime.serving import Serving


def predict(
    model: Serving,
    data: Any,
    *,
    label: str | None = None,
    text: str | Sequence[str] = (),
    skip_unreadable: bool = False,
) -> pd.DataFrame:
    """Classify data. Returns one row per sample, in input order.

    Parameters
    ----------
    model : from `layerlens.runtime.load` or `load_onnx`.
    data : a path or a loader, as `extract` takes them. Of data with a training and a test part, the latter is used.
    label : the column of a table that holds the classes, if that is not evident. They are not used.
    text : the column or two that hold the text, if they are not the run's.
    skip_unreadable : leave out images that cannot be decoded, and list them in the result's `attrs["skipped"]`.
    """
    source, loader, skipped = None, None, list[str]()
    if isinstance(data, str | Path):
        source = open_inputs(model, data, label, text)
        if skip_unreadable and source.kind == "images":
            (source,), skipped = without_unreadable(source)
        batches = batches_of(model, source)
    else:
        loader = Loader.of(data)
        batches = map(as_batch, loader.batches)

    def counted() -> Iterator[Any]:
        with progress("Predicting", len(source) if source else None, "samples") as advance:
            for batch in batches:
                yield as_given(batch)
                advance(len(batch.answers))

    prediction, confidence, layer = (column.numpy() for column in model.stream(counted()))
    frame = pd.DataFrame(
        {
            "sample_id": source.ids if source else loader and loader.ids(0, len(layer)),
            "prediction": prediction,
            "class": np.array(model.classes)[prediction],
            "confidence": confidence,
            "layer": layer,
            "name": np.array(model.layers)[layer],
        }
    )
    frame.attrs["skipped"] = skipped
    return frame
