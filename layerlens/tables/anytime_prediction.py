"""Anytime prediction: whether stopping later is ever worse, for the softmax and its alternatives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis import anytime as diagnostics
from layerlens.analysis.seeding import seeded_order
from layerlens.tables.calibration import metrics, tested
from layerlens.tables.registry import Omissions, by_layer, table
from layerlens.trace import Trace

# The options of `Trace.product`.
Product = dict[str, Any] | None


def _by_method(trace: Trace, product: Product, rows_of: Callable[[Trace], pd.DataFrame]) -> pd.DataFrame:
    trace.require_logits()
    methods = {"softmax": lambda: trace, "product": lambda: trace.product(**product or {}), "caching": trace.caching}
    omissions, frames = Omissions(), []
    for name, transform in methods.items():
        with omissions.attempt(name):
            frames.append(rows_of(transform()))
            frames[-1].insert(0, "method", name)
    return omissions.join(frames)


def _drops(trace: Trace) -> np.ndarray:
    return diagnostics.largest_drop(np.exp(tested(trace).label_logprob, dtype=float))


@table("anytime", reads=("product",))
def anytime(trace: Trace, *, product: Product = None) -> pd.DataFrame:
    """One row per method and layer. `fell_back` counts the samples whose product had no class left.

    Parameters
    ----------
    trace : Trace
    product : dict, optional
        The arguments of `Trace.product`.
    """

    def rows_of(method: Trace) -> pd.DataFrame:
        readings = tested(method)
        correct, measured = readings.label_rank == 0, metrics(readings)
        return by_layer(
            trace,
            cost=trace.relative_costs(),
            accuracy=measured["accuracy"],
            ece=measured["ece"],
            entropy=readings.entropy.mean(axis=1, dtype=float),
            label_probability=np.exp(readings.label_logprob, dtype=float).mean(axis=1),
            largest_drop=_drops(method).mean(axis=1),
            overthinking=diagnostics.overthinking(correct),
            hindsight_improvability=diagnostics.hindsight_improvability(correct),
            gain_per_cost=diagnostics.gain_per_cost(measured["accuracy"], trace.relative_costs()),
            fell_back=method.fell_back("test").sum(axis=1),
        )

    return _by_method(trace, product, rows_of)


@table("anytime", reads=("product",))
def monotonicity(trace: Trace, *, product: Product = None) -> pd.DataFrame:
    """One row per method and size of drop: the share of samples whose label's probability ever falls by more.

    Parameters
    ----------
    trace, product
        As for `anytime`.
    """
    levels = np.array(diagnostics.DROP_LEVELS)
    return _by_method(
        trace,
        product,
        lambda method: pd.DataFrame({"drop": levels, "share": (_drops(method)[-1] > levels[:, None]).mean(axis=1)}),
    )


@table("anytime", reads=("product",))
def anytime_samples(trace: Trace, *, product: Product = None) -> pd.DataFrame:
    """One row per method and labelled sample. `overthought` is right at some exit, but not at the last.

    Parameters
    ----------
    trace, product
        As for `anytime`.
    """

    def rows_of(method: Trace) -> pd.DataFrame:
        correct = tested(method).label_rank == 0
        columns = {"largest_drop": _drops(method)[-1], "overthought": correct.any(axis=0) & ~correct[-1]}
        return pd.DataFrame({"sample_id": trace.ids[trace.rows("test", labelled=True)], **columns})

    return _by_method(trace, product, rows_of)


@table("anytime", reads=("product",))
def trajectories(trace: Trace, *, samples: int = 20, product: Product = None) -> pd.DataFrame:
    """One row per method, layer and one of a seeded few samples: the probability of its label.

    Parameters
    ----------
    trace : Trace
    samples : int
        How many samples to follow.
    product : dict, optional
        The arguments of `Trace.product`.
    """
    ids = trace.ids[trace.rows("test", labelled=True)]
    picked = seeded_order(ids, 0, "trajectories")[:samples]

    def rows_of(method: Trace) -> pd.DataFrame:
        probability = np.exp(tested(method).label_logprob[:, picked], dtype=float)
        frame = pd.DataFrame({"sample_id": ids[picked]}).merge(by_layer(trace), how="cross")
        return frame.assign(label_probability=probability.T.ravel())

    return _by_method(trace, product, rows_of)
