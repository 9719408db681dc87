"""What one file of cached outputs holds, before its labels are matched to classes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


@dataclass
class Content:
    """The first fields are the arguments of `Trace.from_logits` or `Trace.from_predictions`."""

    file: Path
    logits: Any = None
    prediction: Any = None
    confidence: Any = None
    labels: Any = None
    split: Any = None
    cost: Any = None
    layers: Any = None
    classes: Any = None
    ids: Any = None
    order: str | None = None
    # The keys or columns that hold each role, and those that hold none.
    sources: dict[str, list[str]] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    unused_rows: list[str] = field(default_factory=list)
    # Every key or column, with a value per sample, that might identify the samples in another file.
    identifiers: dict[str, np.ndarray] = field(default_factory=dict)
    # The columns that --keep and --group name, under the user's names for them.
    kept: dict[str, pd.Series] = field(default_factory=dict)
    # The class in the name of each column of logits: cat for logit_cat.
    column_classes: list[str] | None = None
    # Whether the file has those columns in another order, as it would if their numbers were names.
    has_columns_shuffled: bool = False
    # Whether the labels come from a text file, where a name and a number look alike.
    untyped: bool = False
