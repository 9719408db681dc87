"""A table with a row per sample and layer, in any order, as arrays of layers and samples."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import folded
from layerlens.analysis.parallel import spans
from layerlens.errors import LayerlensError, some
from layerlens.files.mapped import CHUNK_VALUES, spilled, take
from layerlens.importers.content import Content
from layerlens.importers.ordering import is_in_text_order, numbered_order
from layerlens.progress import note
from layerlens.tabular.columns import distinct_texts, is_missing, whole_number


def note_stacked_layers(rows: Content) -> None:
    """Warns if two unused columns cross as samples and layers do. Seeds and views do too, so it is no error."""
    codes = {name: pd.factorize(rows.identifiers[name])[0] for name in rows.unused if name in rows.identifiers}
    counts = {name: int(places.max()) + 1 for name, places in codes.items() if places.min() >= 0}
    for layer, sample in permutations(counts, 2):
        if not 1 < counts[layer] < counts[sample] or counts[layer] * counts[sample] != len(codes[layer]):
            continue
        crosses = pd.Index(codes[layer] * counts[sample] + codes[sample]).is_unique
        if crosses and (rows.labels is None or pd.Series(rows.labels).groupby(codes[sample]).nunique().max() <= 1):
            note(
                f"WARNING: {rows.file} has a row for each `{sample}` and `{layer}`, and each row is read as a sample. "
                f"If `{layer}` is the layer, pass --key layers={layer} --key ids={sample}. "
                f"If not, the rows of one `{sample}` need to share a --group."
            )
            return


def by_layer(rows: Content, layer: np.ndarray, cost: np.ndarray | None, layers: Sequence[str] | None) -> Content:
    """`rows` has every row as a sample of one layer. `layer` and `cost` are per row, and `layers` the user's."""
    file = rows.file
    if rows.ids is None:
        raise LayerlensError(
            f"{file} has a row per layer, so it needs sample ids. Name their column with --key ids=NAME. "
            f"If `{rows.sources['layers'][0]}` is something else, pass --key layers=none."
        )
    if rows.layers:
        raise LayerlensError(
            f"{file} has a row per layer, so choose one of {some(rows.layers)} with --key logits=NAME."
        )
    place, names = _places(layer, rows.ids, layers, file)
    ids = rows.ids[place[0]]
    content = replace(rows, ids=ids, layers=names, identifiers={})
    for role in ("logits", "prediction", "confidence"):
        if (values := getattr(rows, role)) is not None:
            setattr(content, role, gathered(values[0], place))
    for role in ("labels", "split"):
        if (values := getattr(rows, role)) is not None:
            setattr(content, role, _same_in_all(values[place], role, ids, file))
    content.kept = {
        name: pd.Series(_same_in_all(column.to_numpy()[place], f"`{name}`", ids, file))
        for name, column in rows.kept.items()
    }
    if cost is not None:
        content.cost = _same_in_all(cost[place].T, "cost", names, file)
    for name, values in rows.identifiers.items():
        if (values[place] == values[place[0]]).all():
            content.identifiers[name] = values[place[0]]
    return content


def gathered(values: np.ndarray, place: np.ndarray) -> np.ndarray:
    """`values[place]`, on disk if they are logits."""
    if values.ndim == 1:
        return values[place]
    chunks = spans(place.size, CHUNK_VALUES // values.shape[1])
    return spilled(take(values, place.ravel()[rows]) for rows in chunks).reshape(*place.shape, -1)


def _places(
    layer: np.ndarray, ids: np.ndarray, layers: Sequence[str] | None, file: Path
) -> tuple[np.ndarray, list[str]]:
    """The row of each layer and sample, and the layers' names."""
    sample = pd.factorize(ids)[0]
    found, layer_of_row = distinct_texts(layer)
    names = list(layers or numbered_order(found) or found)
    if sorted(names) != sorted(found):
        raise LayerlensError(f"{file} has the layers {some(found)}, but --layers names {some(names)}.")
    count = sample.max() + 1
    cell = pd.Index(names).get_indexer(found)[layer_of_row] * count + sample
    if len(names) * count > 10 * len(cell):
        raise LayerlensError(f"In {file}, most samples lack most layers. If it has one layer, pass --key layers=none.")
    rows_in = np.bincount(cell, minlength=len(names) * count).reshape(len(names), -1)
    if (rows_in != 1).any():
        at, who = np.argwhere(rows_in != 1)[0]
        raise LayerlensError(
            f"{file} has {rows_in[at, who]} rows for sample {ids[sample == who][0]} at layer {names[at]}."
        )
    place = np.argsort(cell).reshape(rows_in.shape)
    if not layers and not numbered_order(found) and ((np.diff(place, axis=0) < 0).any() or is_in_text_order(found)):
        raise LayerlensError(f"The rows of {file} do not show the order of {some(found)}. Give it with --layers.")
    return place, names


def _same_in_all(values: np.ndarray, role: str, owners: Any, file: Path) -> np.ndarray:
    """The one value of each column, which belongs to one of `owners`: samples, or layers for the cost."""
    texts, places = distinct_texts(values)
    meanings = [
        "" if is_missing(text) else folded(text) if whole_number(text) is None else whole_number(text) for text in texts
    ]
    meant = pd.factorize(np.array(meanings, object))[0][places].reshape(values.shape)
    if (meant != meant[0]).any():
        row, at = np.argwhere(meant != meant[0])[0]
        raise LayerlensError(
            f"In {file}, the rows of {'layer' if role == 'cost' else 'sample'} {owners[at]} disagree about the "
            f"{role}: '{values[0, at]}' and '{values[row, at]}'."
        )
    return values[0]
