"""What the words are written from."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from layerlens.planning.chance import chance_warning
from layerlens.trace import BaseTrace, Trace
from layerlens.trace.full_model import last_layer_words

Tables = Mapping[str, pd.DataFrame]


@dataclass(frozen=True)
class Results:
    """One run's saved `tables`, which hold every measured number. The `trace` only says what kind of run it is.

    `run` is what a command should call the run, and `on` the transform that the tables are of, if any.
    """

    trace: BaseTrace
    tables: Tables
    run: str
    on: str | None = None

    @property
    def has_labels(self) -> bool:
        return len(self.trace.rows("test", labelled=True)) > 0

    @property
    def is_at_chance(self) -> bool:
        return chance_warning(self.trace) is not None

    @property
    def last_layer(self) -> str:
        """What to call the layer in the last row of a table."""
        words = last_layer_words(self.trace) if isinstance(self.trace, Trace) else "the last layer"
        return f"{words} under `{self.on}`" if self.on else words

    @property
    def on_option(self) -> list[str]:
        return ["--on", self.on] if self.on else []

    def command(self, name: str, *options: str) -> str:
        return " ".join(["layerlens", name, shlex.quote(self.run), *options])
