"""A table of file names and labels, and the image that each of its rows names."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from layerlens.data.answers import Answers
from layerlens.data.features import is_id
from layerlens.data.folders import ImageFolder, image_splits, is_image
from layerlens.data.split_names import SplitName, shard_group, split_name
from layerlens.errors import LayerlensError, some
from layerlens.progress import note
from layerlens.tabular.names import ALIASES, ROW_INDEX, columns_for, plain
from layerlens.tabular.reading import DELIMITED_SUFFIXES, read_chunks, read_table
from layerlens.tabular.text import format_suffix

# A table with more columns than this holds features, unless it names image files that exist.
MANY_COLUMNS = 20


@dataclass(frozen=True)
class ListedSplit:
    name: str
    split: SplitName
    files: list[str]


@dataclass(frozen=True)
class ImageTable:
    """The rows of `file` whose image exists. `rows` has the other columns, and the images' paths as its index."""

    file: Path
    split: SplitName
    rows: pd.DataFrame

    def answer_column(self, answers: Answers) -> str | None:
        names = list(self.rows.columns)
        return answers.column(names, self.file, [name for name in names if name == answers.implied])

    def other_columns(self) -> list[str]:
        """Those whose name does not tell what they hold."""
        known = {"caption", "prompt", self._split_column()}.union(*ALIASES.values())
        return [name for name in self.rows.columns if not {name, plain(name)} & known and not is_id(name)]

    def splits(self) -> list[ListedSplit]:
        """One for each value in a column of split words. With no such column, the whole table is one."""
        if (column := self._split_column()) is None:
            return [ListedSplit(self.file.name, self.split, list(self.rows.index.unique()))]
        return [
            ListedSplit(f"{word} in {self.file.name}", split_name(str(word)), list(rows.index.unique()))
            for word, rows in self.rows.groupby(column)
        ]

    def _split_column(self) -> str | None:
        for name in self.rows.columns:
            values = self.rows[name].dropna().astype(str).unique()
            is_split = [split_name(value).is_bare for value in values[:10]]
            if any(is_split) and (plain(name) in ALIASES["split"] or (len(values) > 1 and all(is_split))):
                return name
        return None


def with_implied_label(answers: Answers, tables: list[ImageTable]) -> Answers:
    """Where no column is named as the labels, and the tables have only one beside the file names, it is that one."""
    others = {name for table in tables for name in table.other_columns() if name not in answers.kept}
    is_named = any(answers.fitting(list(table.rows.columns)) for table in tables)
    if answers.may_imply and len(others) == 1 and not is_named and not answers.chosen:
        return replace(answers, implied=others.pop())
    return answers


def read_image_table(root: Path, file: str, images: Callable[[], ImageFolder]) -> ImageTable | None:
    """None if the table names no images.

    Parameters
    ----------
    root, file
        The table is `root / file`.
    images
        Lists the images below `root`. That can be slow, so it is not called for a table that holds features.
    """
    path = root / file
    top = next(read_chunks(path)).frame().head(100)
    has_header = format_suffix(path) not in DELIMITED_SUFFIXES or not _starts_with_an_image(list(top.columns))
    if has_header and not _name_columns(top):
        return None
    table = read_table(path) if has_header else _without_header(path)
    split = split_name(shard_group(file).rpartition("/")[2])
    finder = _ImageFinder(root, path, _images_in_reach(images(), file, split))
    for column in _name_columns(table):
        names = table[column].fillna("").astype(str)
        found = names.map(finder.find)
        has_suffix = names.map(is_image).any()
        # In a table of features, a few ids may be the names of plots by chance.
        is_convincing = has_suffix or len(table.columns) <= 2 or found.notna().mean() >= 0.5
        if found.notna().any() and is_convincing:
            if found.isna().any():
                note(
                    f"{found.isna().sum():,} of the {len(table):,} rows of {path} are left out, because they name no "
                    f"image that exists. The first is {names[found.isna()].iloc[0]!r}."
                )
            rows = table.drop(columns=column).set_axis(pd.Index(found))
            return ImageTable(path, split, rows[rows.index.notna()])
        if has_suffix and not _may_hold_features(table):
            raise LayerlensError(
                f"{path} names images, such as {names.iloc[0]}, but none is in {root} or below it. "
                "Give a folder that holds both the table and the images, or write the images' paths in the table."
            )
    return None


def _may_hold_features(table: pd.DataFrame) -> bool:
    numeric = [name for name in table.select_dtypes("number") if plain(name) not in ALIASES["labels"]]
    return len(table.columns) > MANY_COLUMNS or not all(map(is_id, numeric))


def _starts_with_an_image(header: list[str]) -> bool:
    """Whether the first line is a row such as `a.jpg,cat`, `a.jpg 3` or `cat/17`."""
    return any(map(is_image, [*header, *header[0].split()])) or (len(header) == 1 and "/" in header[0])


def _without_header(path: Path) -> pd.DataFrame:
    """A file name and then its label, as in Tiny ImageNet and Caffe's lists. Further columns are left out."""
    table = read_table(path, header=False)
    if len(table.columns) == 1 and not is_image(table.iat[0, 0]):
        table = table["0"].str.rsplit(n=1, expand=True)
    table = table.iloc[:, :2]
    if is_image(table.iat[0, -1]):
        table = table.iloc[:, ::-1]
    return table.set_axis(["file", "label"][: len(table.columns)], axis=1)


def _name_columns(table: pd.DataFrame) -> list[str]:
    """The columns that could name images, the likeliest first."""
    top = table.head(100)
    with_suffix = [name for name in table.columns if any(is_image(str(cell)) for cell in top[name])]
    if with_suffix:
        return columns_for(with_suffix, "file") or with_suffix
    if len(table.columns) > MANY_COLUMNS:
        return []
    names = list(table.columns)
    candidates = columns_for(names, "file") + columns_for(names, "ids")
    # Competitions name their first column freely: `id_code`, `isic_id`, `name`.
    for first in [name for name in names if name != ROW_INDEX][:1]:
        cells = top[first].astype(str)
        is_measurement = cells.str.fullmatch(r"-?\d*\.\d+").any()
        if cells.is_unique and not is_measurement and plain(first) not in ALIASES["labels"]:
            candidates.append(first)
    return list(dict.fromkeys(candidates))


def _images_in_reach(images: ImageFolder, file: str, split: SplitName) -> list[str]:
    """`train/` and `test/` often reuse file names, so a table looks in the folder of its own split."""
    folder = posixpath.dirname(file)
    own = [image for each in image_splits(images) if each.split.is_same_split(split) for image in each.files]
    return own or [image for image in images.files if image.startswith(f"{folder}/")] or images.files


class _ImageFinder:
    """Finds an image by its path from the table's folder, or by the end of its path, with or without the suffix."""

    def __init__(self, root: Path, table: Path, images: list[str]) -> None:
        self.root = root
        self.table = table
        self.folder = table.parent.relative_to(root).as_posix()
        self.images = set(images)
        self.by_ending: dict[str, list[str]] = {}
        for image in images:
            for ending in _endings(image):
                self.by_ending.setdefault(ending, []).append(image)
                self.by_ending.setdefault(posixpath.splitext(ending)[0], []).append(image)

    def find(self, name: str) -> str | None:
        """The image's path from `root`."""
        name = posixpath.normpath(name.replace("\\", "/"))
        direct = posixpath.normpath(posixpath.join(self.folder, name))
        if direct in self.images:
            return direct
        found = self.by_ending.get(name, [])
        if len(found) > 1:
            raise LayerlensError(
                f"{name!r} in {self.table} could be any of {some(found)}. Write each image's path in the table."
            )
        if found:
            return found[0]
        if is_image(name) and (self.root / direct).is_file():
            return direct.removeprefix(f"{self.root.absolute().as_posix()}/")
        # A path from the machine that the table was written on.
        return next((ending for ending in _endings(name) if ending in self.images), None)


def _endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
