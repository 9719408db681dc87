"""Several files, each with one layer of the same samples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import as_array
from layerlens.errors import LayerlensError
from layerlens.importers.bundles import one_layer
from layerlens.importers.content import Content
from layerlens.importers.long_tables import gathered
from layerlens.tabular.names import ROW_INDEX
from layerlens.trace.arrays import as_texts


def as_layers(each: Sequence[Content]) -> Content:
    """Samples come in the order of the first file."""
    first = each[0]
    rows = [_rows_like(first, content) for content in each]
    names = [content.file.name.removesuffix(".gz").rpartition(".")[0] for content in each]
    joined = replace(first, layers=names, order="layers-first", logits=None, prediction=None)
    for role in ("logits",) if first.logits is not None else ("prediction", "confidence"):
        setattr(joined, role, [_only_layer(content, role, order) for content, order in zip(each, rows, strict=True)])
    return joined


def _rows_like(first: Content, content: Content) -> np.ndarray | None:
    """The rows of `content` in the order of `first`, or None if they are in it."""
    rows = None
    if first.ids is not None and content.ids is not None:
        wanted, index = pd.Index(as_texts(first.ids)), pd.Index(as_texts(content.ids))
        if not wanted.equals(index) and index.is_unique and set(wanted) == set(index):
            rows = index.get_indexer(wanted)
    compared = {role: (getattr(first, role), getattr(content, role)) for role in ("ids", "labels", "split")}
    for name, values in first.identifiers.items():
        could_identify = len(pd.unique(values)) == len(values) and (name != ROW_INDEX or first.ids is None)
        if could_identify and name in content.identifiers and rows is None:
            compared[f"`{name}`"] = values, content.identifiers[name]
    compared["classes"] = _classes(first), _classes(content)
    for role, (ours, theirs) in compared.items():
        if theirs is not None and rows is not None and role != "classes":
            theirs = as_array(theirs, keep_text=True)[rows]
        if not np.array_equal(as_texts(ours), as_texts(theirs)):
            raise LayerlensError(
                f"{content.file} and {first.file} differ in their {role}, so they are not layers of one run."
            )
    return rows


def _only_layer(content: Content, role: str, rows: np.ndarray | None) -> np.ndarray:
    dimensions = 2 if role == "logits" else 1
    values = as_array(getattr(content, role))
    values = one_layer(values) if role == "logits" else values
    values = values[0] if values.ndim > dimensions and len(values) == 1 else values
    if values.ndim != dimensions:
        raise LayerlensError(f"Each file must hold one layer's {role}, but {content.file} does not.")
    return values if rows is None else gathered(values, rows)


def _classes(content: Content) -> object:
    return content.column_classes if content.classes is None else content.classes
