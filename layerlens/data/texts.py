"""Text: a column or two of a table, or a file with one sample per line."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from layerlens.data.answers import Answers, no_answers
from layerlens.data.features import is_id, require_columns, row_ids
from layerlens.data.parquet import declared_classes_of
from layerlens.data.source import Record, Source
from layerlens.errors import LayerlensError, some
from layerlens.progress import note
from layerlens.tabular.names import columns_for, find_column, plain
from layerlens.tabular.reading import PARQUET_SUFFIXES, is_table, read_table
from layerlens.tabular.text import format_suffix, open_text

PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text", "textpair"),
    ("question", "sentence"),
)
# A byte that UTF-8 never uses joins the two texts of a pair.
BETWEEN = b"\xff"


def named_columns(text: str | Sequence[str]) -> list[str]:
    """The columns that `--text` names."""
    return text.split(",") if isinstance(text, str) else list(text)


def texts_of(record: Record) -> list[str]:
    return [part.decode() for part in bytes(record).split(BETWEEN)]


def open_texts(
    root: Path, files: Sequence[str], answers: Answers, chosen: Sequence[str], columns: list[str] | None
) -> Source:
    """`files` are the shards of one table, relative to `root`.

    `chosen` are the text columns that the user named, if any. `columns` are those that the other data has.
    """
    first = root / files[0]
    frames = [_read(root / file, [*chosen, *answers.named]) for file in files]
    names = list(frames[0].columns)
    declared = declared_classes_of(first) if format_suffix(first) in PARQUET_SUFFIXES else {}
    answer = answers.column(names, first, list(declared))
    kept = answers.kept.required(names, first)
    free = [name for name in names if name != answer and name not in answers.kept]
    is_evident = chosen or columns or columns_for(names, "text") or not free
    own = _text_columns([name for name in names if name != answer] if is_evident else free, chosen, columns, first)
    for file, frame in zip(files, frames, strict=True):
        require_columns([*own, answer, *kept.values()], list(frame.columns), root / file)
    table = pd.concat(frames, ignore_index=True)
    if answer is None and (unused := [name for name in free if name not in own and not is_id(name)]):
        note(f"{first} is read as unlabelled. If one of {some(unused)} holds the classes, name it with --label.")
    labels, classes = answers.read(table[answer] if answer else no_answers(len(table)), declared.get(answer or ""))
    parts = [["" if pd.isna(cell) else str(cell).strip() for cell in table[name].tolist()] for name in own]
    records = [BETWEEN.join(text.encode() for text in texts) for texts in zip(*parts, strict=True)]
    has_text = np.array([any(texts) for texts in zip(*parts, strict=True)], bool)
    if not has_text.any():
        raise LayerlensError(f"{first} has no text in `{own[0]}`.")
    if not has_text.all():
        note(f"Left out {(~has_text).sum():,} rows of {first} that have no text.")
    source = Source(
        name=str(first),
        kind="text",
        ids=row_ids(files, [len(frame) for frame in frames]),
        labels=labels,
        classes=classes,
        read_rows=lambda rows: (records[row] for row in rows),
        rows=np.arange(len(table)),
        columns=own,
    )
    return source.keeping(answers.kept.taken(table, first), answers.kept.group).subset(has_text)


def _read(file: Path, named: Sequence[str]) -> pd.DataFrame:
    """A .txt file is a table only if the user names a column of it."""
    if not is_table(file):
        raise LayerlensError(f"The model takes text, but {file} is not CSV, TSV, JSON lines, Parquet or .txt.")
    if format_suffix(file) != ".txt" or named:
        return read_table(file, [*named, *(name for pair in PAIRS for name in pair)])
    with open_text(file) as text:
        return pd.DataFrame({"text": text.read().rstrip("\n").split("\n")})


def _text_columns(names: list[str], chosen: Sequence[str], columns: list[str] | None, file: Path) -> list[str]:
    by_plain = {plain(name): name for name in names}
    pairs = [[by_plain[name] for name in pair] for pair in PAIRS if set(pair) <= by_plain.keys()]
    if chosen:
        found = [str(find_column(names, "text", name, option="--text", where=file)) for name in chosen]
    elif columns and set(columns) <= set(names):
        found = columns
    elif pairs:
        found = pairs[0]
    else:
        found = columns_for(names, "text") or [name for name in names if not is_id(name)]
        if len(found) != 1:
            raise LayerlensError(f"Cannot tell which of {some(names)} in {file} holds the text. Name it with --text.")
    if len(found) > 2:
        raise LayerlensError(f"--text takes one column, or two for pairs of texts, but got {some(found)}.")
    if columns and len(found) != len(columns):
        raise LayerlensError(
            f"The other data's texts are in {some(columns)}, but {file} has {some(found)}. Use --text."
        )
    return found
