"""The tables that `analyze` writes. A new one is one function with the `@table` decorator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, wraps
from inspect import signature
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from layerlens.errors import LayerlensError, NotApplicable
from layerlens.trace import BaseTrace, Trace

GROUPS = ("calibration", "calibrators", "decisions", "policies", "anytime", "sets")
# `analyze` runs this group unasked only on a trace of at most so many logits. Fewer classes than ten save no time.
COSTLY_GROUP, SMALL_TRACE, FEWEST_CLASSES = "calibrators", 5_000_000, 10

Function = TypeVar("Function", bound=Callable[..., pd.DataFrame])


@dataclass(frozen=True)
class Table:
    group: str
    compute: Callable[..., pd.DataFrame]
    applies: Callable[[Any], bool]
    reads: tuple[str, ...]

    @cached_property
    def options(self) -> set[str]:
        """Those that `analyze` passes on."""
        parameters = signature(self.compute).parameters.values()
        return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} - {"by"}

    @property
    def is_breakdown(self) -> bool:
        """Whether it must be told what to divide the samples `by`."""
        by = signature(self.compute).parameters.get("by")
        return by is not None and by.default is by.empty


TABLES: dict[str, Table] = {}


def table(
    group: str, *, regression: bool = False, when: Callable[[Any], Any] = lambda _: True, reads: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """`regression` tables take either kind of trace. `analyze` only tries a table `when` it has something to show.

    `reads` names the transforms of the trace that it needs, so that all tables' can share one pass over the logits.
    """

    def register(function: Function) -> Function:
        kind = BaseTrace if regression else Trace

        @wraps(function)
        def compute(trace: Any, *arguments: Any, **options: Any) -> pd.DataFrame:
            if not isinstance(trace, BaseTrace):
                raise LayerlensError(f"Expected a trace, as from layerlens.load(run), but got {type(trace).__name__}.")
            if not isinstance(trace, kind):
                raise NotApplicable("it is for classifiers, and this is a regression trace")
            trace.required_rows("test")
            return function(trace, *arguments, **options)

        TABLES[function.__name__] = Table(
            group, compute, lambda trace: isinstance(trace, kind) and bool(when(trace)), reads
        )
        return cast(Function, compute)

    return register


def is_small(trace: Trace) -> bool:
    width = len(trace.classes) if trace.blocks else 1
    return len(trace.layers) * len(trace) * max(width, FEWEST_CLASSES) <= SMALL_TRACE


class Omissions(dict[str, str]):
    """The parts of a table that do not apply to a trace, with the reasons. They go in `attrs["left_out"]`."""

    @contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as reason:
            self[part] = str(reason)

    def join(self, frames: list[pd.DataFrame]) -> pd.DataFrame:
        if not frames:
            raise NotApplicable(next(iter(self.values()), "nothing was asked for"))
        frame = pd.concat(frames, ignore_index=True)
        frame.attrs["left_out"] = dict(self)
        return frame


def by_layer(trace: BaseTrace, **columns: Any) -> pd.DataFrame:
    return pd.DataFrame({"layer": np.arange(len(trace.layers)), "name": trace.layers, **columns})


def listed(names: Any, everything: Any) -> list[Any]:
    """One name, several, or with None all of them."""
    return list(everything if names is None else [names] if np.isscalar(names) else names)
