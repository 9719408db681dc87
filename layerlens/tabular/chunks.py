"""Some rows of a table, whatever its format."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa


@dataclass(frozen=True)
class Chunk:
    """`numbers` tells where each row of `cells` is in `file`: its line in text, and its row in Parquet."""

    cells: pa.Table
    numbers: np.ndarray
    file: Path
    unit: str = "Line"

    def place(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]} of {self.file}"

    def frame(self) -> pd.DataFrame:
        # With a blank among them, whole numbers would become floats, and long ids would lose digits.
        frame = self.cells.to_pandas(ignore_metadata=True, integer_object_nulls=True)
        return frame.set_axis(pd.Index(self.numbers, name=self.unit.lower()))
