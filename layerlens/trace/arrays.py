"""Checks on the ids, splits, names and costs that a trace is made from."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.costs import Costs
from layerlens.analysis.inputs import as_array, as_column
from layerlens.errors import LayerlensError
from layerlens.tabular.columns import distinct_texts
from layerlens.trace.groups import share_of_units

SPLIT_WORDS = {"cal": "cal", "calibration": "cal", "val": "cal", "validation": "cal", "test": "test"}


def as_names(values: Any, count: int, what: str, default: str) -> tuple[str, ...]:
    if values is None:
        return tuple(map(default.format, range(count)))
    names = as_texts(values)
    if len(names) != count:
        raise LayerlensError(f"Expected {count:,} {what} names, to match the logits, but got {len(names):,}.")
    return tuple(names)


def as_ids(values: Any, count: int) -> np.ndarray:
    if values is None:
        return np.arange(count)
    ids = as_column(as_array(values, keep_text=True), count, "sample ids")
    ids = ids.astype(np.int64) if ids.dtype.kind in "iu" else as_texts(ids)
    if not pd.Index(ids).is_unique:
        repeated, times = Counter(ids.tolist()).most_common(1)[0]
        raise LayerlensError(f"The sample id {repeated} occurs {times} times. Keep one.")
    return ids


def as_split(values: Any, ids: np.ndarray, units: np.ndarray, seed: int) -> np.ndarray:
    """`cal` or `test` per sample. With nothing given, a seeded half of the `units` each."""
    if values is None:
        return np.where(share_of_units(ids, units, 0.5, seed, "cal"), "cal", "test")
    values = np.full(len(ids), values) if isinstance(values, str) else values
    words, inverse = distinct_texts(as_column(values, len(ids), "split"))
    if unknown := [word for word in words if word.strip().lower() not in SPLIT_WORDS]:
        raise LayerlensError(
            f"A split must be `cal` or `test`, but one is {unknown[0]!r}. Leave out samples that trained the model."
        )
    return np.array([SPLIT_WORDS[word.strip().lower()] for word in words])[inverse]


def as_costs(cumulative: Any, layers: int) -> Costs:
    """Heads cost nothing, and the last cost is the full model's. With nothing given, layers count equally."""
    if cumulative is None:
        return Costs((1.0,) * layers, (0.0,) * layers, layers, "layers")
    if isinstance(cumulative, Costs):
        if len(cumulative.stages) != layers:
            raise LayerlensError(f"Expected the costs of {layers} layers, but got those of {len(cumulative.stages)}.")
        return cumulative
    costs = as_array(cumulative).reshape(-1)
    usable = costs.dtype.kind in "iuf" and len(costs) == layers and np.isfinite(costs).all()
    if not usable or costs[-1] <= 0 or (stages := np.diff(costs.astype(float), prepend=0)).min() < 0:
        raise LayerlensError(
            f"Expected {layers} cumulative costs, one per layer, that never fall and end above 0, "
            f"but got {np.array2string(costs, threshold=16)}."
        )
    return Costs(tuple(stages.tolist()), (0.0,) * layers, float(costs[-1]), "imported")


def as_texts(values: Any) -> np.ndarray:
    """As objects, so that one long text does not set the size of all."""
    values = as_array(values, keep_text=True).reshape(-1)
    return np.array([value.decode() if isinstance(value, bytes) else str(value) for value in values], object)
