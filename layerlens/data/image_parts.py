"""The parts of a data set of image files, where folders, tables or both give the splits and the labels."""

import posixpath
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from layerlens.data.answers import Answers, no_answers
from layerlens.data.folders import ImageFolder, ImageSplit, image_source, image_splits, open_class_folders
from layerlens.data.image_tables import ImageTable, read_image_table, with_implied_label
from layerlens.data.parts import Part
from layerlens.data.source import Source
from layerlens.errors import LayerlensError, some
from layerlens.progress import note
from layerlens.tabular.kept import Kept

# A folder with more tables than this has one for each image, such as its boxes.
MANY_TABLES = 20
# Folders such as `images_part_1` only keep a download's pieces apart.
PIECE = re.compile(r"(?<![a-z])(part|batch|shard|chunk|images?)[-_ ]?\d+$", re.IGNORECASE)


def tables_of_images(images: ImageFolder, files: list[str]) -> list[ImageTable]:
    """The tables among `files` that name some of `images`. The others are named as unused."""
    per_folder = Counter(map(posixpath.dirname, files))
    tables, unused = [], []
    for file in files:
        if per_folder[posixpath.dirname(file)] > MANY_TABLES:
            continue
        try:
            table = read_image_table(images.root, file, lambda: images)
        except LayerlensError as error:
            # Class folders need no table, so a broken one that lies beside them stops nothing.
            if not all(_has_class_folders(split) for split in image_splits(images) if not split.split.is_held_out):
                raise
            note(f"{file} is not used. {error}")
            continue
        if table:
            tables.append(table)
        else:
            unused.append(file)
    if unused:
        note(f"These tables in {images.root} give no labels to its images: {some(unused)}.")
    return tables


def folder_parts(images: ImageFolder, tables: list[ImageTable], answers: Answers) -> list[Part]:
    """All the images in a folder, with the tables that were found there."""
    if answers.chosen and tables and not any(answers.fitting(list(table.rows.columns)) for table in tables):
        raise answers.unclear(list(tables[0].rows.columns), tables[0].file)
    answers = with_implied_label(answers, tables)

    def opened(split: ImageSplit, _: list[str] | None) -> Source:
        return _with_kept(_open_split(split, tables, answers), tables, answers.kept)

    return [
        Part(split.name, split.split, partial(opened, split), answers.implied)
        for split in _with_listed_splits(image_splits(images), tables)
    ]


def table_parts(table: ImageTable, answers: Answers) -> list[Part]:
    """Only the images that a table names, in its order."""
    answers = with_implied_label(answers, [table])

    def opened(files: list[str], _: list[str] | None) -> Source:
        return _with_kept(_open_listed(table.file.parent, files, [table], answers), [table], answers.kept)

    return [Part(each.name, each.split, partial(opened, each.files), answers.implied) for each in table.splits()]


def _with_kept(source: Source, tables: list[ImageTable], kept: Kept) -> Source:
    """`source`, with the columns to keep from whichever tables have them."""
    if not kept or not tables:
        return source
    kept.required(dict.fromkeys(name for table in tables for name in table.rows), some(str(t.file) for t in tables))
    columns = {}
    for name in kept.names:
        parts = [table.rows[found[name]] for table in tables if name in (found := kept.among(table.rows.columns))]
        values = pd.concat(parts).dropna()
        values = values[~values.reset_index().duplicated().to_numpy()]
        if not values.index.is_unique:
            image = values.index[values.index.duplicated()][0]
            raise LayerlensError(f"{image} has several values of `{name}`: {some(map(str, values[image]))}. Keep one.")
        columns[name] = values.astype(object).reindex(source.ids).infer_objects()
    return source.keeping(pd.DataFrame(columns), kept.group)


def _with_listed_splits(splits: list[ImageSplit], tables: list[ImageTable]) -> list[ImageSplit]:
    """Adds the splits that only tables name, such as a `val.csv` of images in `train/`, and moves their images."""
    listed = []
    for table in tables:
        for new in table.splits():
            if new.split.word and not any(new.split.is_same_split(each.split) for each in splits):
                home = next((each for each in splits if new.files[0] in each.files), splits[0])
                listed.append(ImageSplit(new.name, new.split, new.files, home.class_parent))
    if not any(each.split.is_training for each in splits + listed):
        return splits
    moved = {file for each in listed for file in each.files}
    for each in splits:
        if files := [file for file in each.files if file not in moved]:
            name = each.name if each.split.word or files == each.files else f"{len(files):,} images in no table"
            listed.append(replace(each, name=name, files=files))
    return listed


def _has_class_folders(split: ImageSplit) -> bool:
    names = split.class_parent.subfolders
    return len(names) > 1 and not all(map(PIECE.search, names))


def _open_split(split: ImageSplit, tables: list[ImageTable], answers: Answers) -> Source:
    tables = [table for table in tables if table.rows.index.isin(split.files).any()]
    if not tables and not answers.target:
        return open_class_folders(split)
    # Labels that a test table withholds may be in a table of another split, or nowhere.
    answers = replace(answers, may_be_absent=True)
    root = split.class_parent.root
    if answers.target or not _has_class_folders(split):
        return _open_listed(root, split.files, tables, answers)
    if not answers.to_fit:
        answers = replace(answers, implied=None)
    labelling = [table for table in tables if table.answer_column(answers)]
    if not labelling:
        return open_class_folders(split)
    listed = _open_listed(root, split.files, labelling, answers)
    if answers.label:
        return listed
    folders = [file.removeprefix(split.class_parent.prefix).partition("/")[0] for file in split.files]
    pairs = pd.DataFrame({"folder": folders, "label": listed.labels})[listed.labelled].drop_duplicates()
    if pairs["folder"].is_unique and pairs["label"].is_unique:
        return open_class_folders(split)
    if all(table.file.stem == "metadata" for table in labelling):
        return listed
    column = labelling[0].answer_column(answers)
    remedy = f"pass --keep {column} to `extract`, or move" if column == answers.implied else "move"
    raise LayerlensError(
        f"The folders in {split.class_parent.path} and the column {column!r} of {labelling[0].file} give the images "
        f"different classes. To use the table, pass --label {column}. To use the folders, {remedy} the table elsewhere."
    )


def _open_listed(root: Path, files: list[str], tables: list[ImageTable], answers: Answers) -> Source:
    """`files` with the labels that `tables` give them."""
    columns = [(table, column) for table in tables if (column := table.answer_column(answers))]
    if not columns:
        for table in tables:
            if others := [name for name in table.other_columns() if name not in answers.kept]:
                note(f"No column of {table.file} is named as labels. To use one of {some(others)}, pass --label.")
        return image_source(str(tables[0].file if tables else root), root, files, *answers.read(no_answers(len(files))))
    table, column = columns[0]
    values = _one_answer_each(files, columns)
    labels, classes = answers.read(values.reindex(files).rename(column))
    message = f"The {'targets' if answers.target else 'labels'} are the column `{column}` of {table.file}."
    if lacking := len(files) - len(values):
        message += f" It has none for {lacking:,} of the {len(files):,} images, which are unlabelled."
    note(message)
    return image_source(str(table.file), root, files, labels, classes)


def _one_answer_each(files: list[str], columns: list[tuple[ImageTable, str]]) -> pd.Series:
    """By image. Rows that say the same count once."""
    values = pd.concat([table.rows[column].dropna().astype(str) for table, column in columns])
    values = values[values.index.isin(files)]
    values = values[~values.reset_index().duplicated().to_numpy()]
    if not values.index.is_unique:
        image = values.index[values.index.duplicated()][0]
        places = some(str(table.file) for table, _ in columns if image in table.rows.index)
        raise LayerlensError(
            f"{image} has several labels ({some(values[image])}) in {places}. "
            "Give one table as DATA, with one label for each image."
        )
    return values
