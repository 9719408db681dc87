"""What a table's columns hold: numbers, lists of numbers, or classes. Text is read, but never guessed at."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from layerlens.errors import LayerlensError


def holds_lists(column: pd.Series) -> bool:
    first = column.iloc[0]
    return isinstance(first, list | np.ndarray) or (isinstance(first, str) and first.startswith("["))


def lists(column: pd.Series, file: Path, length: int | None = None) -> np.ndarray:
    """Of shape (rows, `length`)."""
    complaint = f"`{column.name}` in {file} must hold one flat list of numbers per row, all of one length"
    try:
        if isinstance(column.iloc[0], str):
            column = column.map(lambda text: text.strip("[]").replace(",", " ").split())
        rows = np.array(column.tolist(), np.float32)
    except (ValueError, TypeError, AttributeError) as error:
        raise LayerlensError(f"{complaint}: {error}") from error
    if rows.ndim != 2 or length not in (None, rows.shape[1]):
        raise LayerlensError(f"{complaint}.")
    return rows


def numbers(columns: pd.DataFrame, file: Path) -> np.ndarray:
    """Of the columns' shape. Text may have a decimal comma or a percent sign."""
    cells = columns.to_numpy()
    with suppress(ValueError, TypeError, pa.ArrowException):
        # Arrow reads numbers from text several times faster than Python does.
        parsed = pa.array(cells.ravel()).cast(pa.float64()) if cells.dtype == object else cells
        if not np.isnan(values := np.asarray(parsed, float)).any():
            return values.reshape(cells.shape)
    text = pd.Series(cells.ravel()).astype(str).str.replace("\N{MINUS SIGN}", "-")
    text = text if text.str.contains(".", regex=False).any() else text.str.replace(",", ".")
    values = pd.to_numeric(text.str.rstrip("% \N{NO-BREAK SPACE}"), errors="coerce").to_numpy(float)
    if np.isnan(values).any():
        row, at = divmod(int(np.isnan(values).argmax()), cells.shape[1])
        place = f"{'Line' if columns.index.name == 'line' else 'Row'} {columns.index[row]}"
        raise LayerlensError(
            f"{place} of {file} has '{cells[row, at]}' in `{columns.columns[at]}`, which is not a number."
        )
    return (values / np.where(text.str.endswith("%"), 100, 1)).reshape(cells.shape)


def as_classes(column: pd.Series) -> np.ndarray:
    """Whole numbers if they all are, with NaN for a blank; otherwise text."""
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype(object).astype(str).where(column.notna(), "")
        if not text.str.fullmatch(r"(-?[0-9]{1,15}(\.[0-9]*)?([eE]\+[0-9]{2})?)?").all():
            return text.to_numpy(str)
        column = pd.Series(np.asarray(pa.array(text.where(text != "")).cast(pa.float64())))
    values = column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
    return values.astype(np.int64) if values.dtype.kind == "f" and not (values % 1 != 0).any() else values
