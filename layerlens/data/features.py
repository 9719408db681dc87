"""Tables of numeric features: which columns they are, and how they are read from CSV and JSON lines."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from layerlens.data.answers import Answers, no_answers
from layerlens.data.source import Source
from layerlens.errors import LayerlensError, some
from layerlens.progress import note
from layerlens.tabular.columns import MISSING, TRUTH_VALUES
from layerlens.tabular.names import ALIASES, ROW_INDEX, plain
from layerlens.tabular.reading import read_table

THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


def is_id(column: str) -> bool:
    return column == ROW_INDEX or plain(column) in ALIASES["ids"]


def feature_columns(
    names: Sequence[str], numeric: Sequence[str], answer: str | None, answers: Answers, file: Path
) -> list[str]:
    """The `numeric` columns among `names`, without ids, groups and the answer."""
    features = [name for name in numeric if name != answer and not is_id(name) and not answers.kept.is_group(name)]
    if not features:
        raise LayerlensError(f"{file} has no image column and no numeric features, only {some(names)}.")
    # `class` beside `label` may be the answer again, and must not become a feature unseen.
    if not answers.chosen and any(plain(name) in ALIASES["labels"] for name in features):
        raise answers.unclear(names, file)
    return features


def require_columns(needed: Sequence[str | None], names: Sequence[str], file: Path) -> None:
    if missing := set(filter(None, needed)) - set(names):
        raise LayerlensError(f"{file} lacks the column {min(missing)!r}, which the other data has.")


def row_ids(files: Sequence[str], counts: Sequence[int]) -> np.ndarray:
    return np.array(
        [f"{file}#{row}" for file, count in zip(files, counts, strict=True) for row in range(count)], object
    )


def open_text_features(root: Path, files: Sequence[str], answers: Answers, columns: list[str] | None) -> Source:
    """`files` are the shards of one table, relative to `root`. `columns` are by default all that are numeric."""
    first = root / files[0]
    frames = [read_table(root / file, answers.named) for file in files]
    names = list(frames[0].columns)
    answer = answers.column(names, first)
    kept = answers.kept.required(names, first)
    for file, frame in zip(files, frames, strict=True):
        require_columns([*(columns or names), answer, *kept.values()], list(frame.columns), root / file)
    table = pd.concat(frames, ignore_index=True)
    free = [name for name in names if name != answer and not is_id(name) and not answers.kept.is_group(name)]
    candidates = columns or free
    numbers = {name: values for name in candidates if (values := _numbers(table[name], first)) is not None}
    if text := [name for name in candidates if name not in numbers]:
        if columns:
            raise LayerlensError(f"The column {text[0]!r} of {first} holds text, but the other data has numbers there.")
        note(f"These columns of {first} hold text, and are not features: {some(text)}.")
    columns = columns or feature_columns(names, list(numbers), answer, answers, first)
    features = np.column_stack([numbers[name] for name in columns])
    labels, classes = answers.read(table[answer] if answer else no_answers(len(table)))
    source = Source(
        name=str(first),
        kind="features",
        ids=row_ids(files, [len(frame) for frame in frames]),
        labels=labels,
        classes=classes,
        read_rows=lambda rows: (features[row] for row in rows),
        rows=np.arange(len(table)),
        columns=columns,
    )
    return source.keeping(answers.kept.taken(table, first), answers.kept.group)


def _numbers(column: pd.Series, file: Path) -> np.ndarray | None:
    """As float32, with a row for each cell, which may hold a list. None for a column of text."""
    # Arrow is much faster than what follows, and enough for plain numbers.
    with suppress(pa.ArrowInvalid):
        return np.asarray(pa.array(column).cast(pa.float32()))[:, None]
    cells = column.fillna("").astype(str).str.lower()
    if cells.str.startswith("[").all():
        items = cells.str.strip("[] ").str.split(r"[,\s]+", regex=True)
        if items.str.len().nunique() == 1:
            numbers = _numbers(items.explode(ignore_index=True), file)
            return None if numbers is None else numbers.reshape(len(cells), -1)
        return None
    with_comma = cells[cells.str.contains(",", regex=False)]
    # The comma is a decimal sign, unless each could as well mark thousands.
    if not with_comma.str.fullmatch(THOUSANDS).all():
        cells = cells.str.replace(",", ".", regex=False)
    for word, number in TRUTH_VALUES.items():
        cells = cells.mask(cells == word, str(number))
    values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float32, na_value=np.nan)
    unread = np.isnan(values) & ~cells.isin(MISSING).to_numpy()
    if not unread.any():
        return values[:, None]
    if (unread.mean() > 0.5 or np.isnan(values).all()) and not cells.str.fullmatch(THOUSANDS).any():
        return None
    raise LayerlensError(
        f"The column {column.name!r} of {file} holds numbers, and also {column[unread].iloc[0]!r}. "
        "Write plain numbers there, or remove the column."
    )
