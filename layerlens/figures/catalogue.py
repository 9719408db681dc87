"""A register of figures or printed tables, each with its caption and the saved table that it needs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import pandas as pd

Tables = Mapping[str, pd.DataFrame]
Function = TypeVar("Function", bound=Callable[..., Any])

# What a user can do about a missing table, if `analyze` alone does not make it.
REMEDIES = {
    "certified_classes": "a policy from `layerlens plan`",
    "training": "a network from `layerlens train`",
    "robustness": "`layerlens extract --corrupt`",
    "intervals": "a regression run",
    "compare_layers": "several runs",
    "compare_policies": "several runs",
    "equal_cost": "runs of a small and a large model",
}


@dataclass(frozen=True)
class Entry:
    table: str
    column: str | None
    caption: str
    make: Callable[..., Any]


class Catalogue(dict[str, Entry]):
    def entry(
        self, table: str, column: str | None = None, *, name: str | None = None
    ) -> Callable[[Function], Function]:
        """The function names the file, and its docstring is the caption. It is called once `column` has values."""

        def register(make: Function) -> Function:
            self[name or make.__name__] = Entry(table, column, " ".join((make.__doc__ or "").split()), make)
            return make

        return register

    def available(self, tables: Tables, missing: dict[str, list[str]]) -> Iterator[tuple[str, Entry, pd.DataFrame]]:
        """The entries that `tables` allow. The others are added to `missing`, under what they lack."""
        for name, entry in self.items():
            frame = tables.get(entry.table)
            if frame is None:
                missing.setdefault(REMEDIES.get(entry.table, f"the table `{entry.table}`"), []).append(name)
            elif entry.column and (entry.column not in frame or frame[entry.column].isna().all()):
                missing.setdefault(f"values of `{entry.column}` in `{entry.table}`", []).append(name)
            else:
                yield name, entry, frame
