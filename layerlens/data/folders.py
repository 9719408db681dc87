"""Images in folders: which folders are splits, which are classes, and which only wrap others."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np

from layerlens.analysis.inputs import UNLABELLED
from layerlens.data.source import Source, class_order
from layerlens.data.split_names import SplitName, split_name
from layerlens.errors import LayerlensError, some

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
# Alone in a folder, one of these is no class.
WRAPPER_NAMES = ("images", "image", "imgs", "img")


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def files_below(folder: Path) -> Iterator[str]:
    """The paths, relative to `folder`, of its visible files."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(filter(is_visible, folders))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        yield from (prefix + name for name in sorted(files) if is_visible(name))


@dataclass(frozen=True)
class ImageFolder:
    """The images at any depth in `root / prefix`. Their paths start at `root`, and are their sample ids."""

    root: Path
    files: list[str]
    # Empty, or ending in a slash.
    prefix: str = ""

    @property
    def path(self) -> Path:
        return self.root / self.prefix

    @cached_property
    def subfolders(self) -> dict[str, "ImageFolder"]:
        """Those that hold images."""
        groups: dict[str, list[str]] = {}
        for file in self.files:
            name, slash, _ = file.removeprefix(self.prefix).partition("/")
            if slash:
                groups.setdefault(name, []).append(file)
        return {name: ImageFolder(self.root, files, f"{self.prefix}{name}/") for name, files in groups.items()}


@dataclass(frozen=True)
class ImageSplit:
    """The images of one split, or of a whole data set that has no splits."""

    name: str
    split: SplitName
    files: list[str]
    # The folder whose subfolders would be the classes.
    class_parent: ImageFolder


def image_splits(images: ImageFolder) -> list[ImageSplit]:
    """Every image is in exactly one of the results."""
    folder = _unwrapped(images)
    if _holds_splits(folder):
        splits = [
            ImageSplit(subfolder.prefix.rstrip("/"), split_name(name), subfolder.files, _unwrapped(subfolder))
            for name, subfolder in folder.subfolders.items()
        ]
    elif _holds_splits_in_each_class(folder):
        groups: dict[str, list[str]] = {}
        for class_folder in folder.subfolders.values():
            for name, subfolder in class_folder.subfolders.items():
                groups.setdefault(name, []).extend(subfolder.files)
        splits = [ImageSplit(f"*/{name}", split_name(name), files, folder) for name, files in groups.items()]
    elif len(folder.subfolders) > 1 and split_name(folder.prefix).is_bare:
        splits = [ImageSplit(folder.prefix.rstrip("/"), split_name(folder.prefix), folder.files, folder)]
    else:
        return [ImageSplit(images.path.name, SplitName(), images.files, folder)]
    placed = {file for split in splits for file in split.files}
    if strays := [file for file in images.files if file not in placed]:
        name = strays[0] if len(strays) == 1 else f"{strays[0]} and {len(strays) - 1:,} more"
        splits.append(ImageSplit(name, SplitName(), strays, folder))
    return splits


def _unwrapped(folder: ImageFolder) -> ImageFolder:
    """Past lone folders, such as those that unpacking an archive adds. A lone class stays a class."""
    if len(folder.subfolders) != 1:
        return folder
    [(name, only)] = folder.subfolders.items()
    inner = _unwrapped(only)
    is_named_split = not folder.prefix and split_name(name).is_bare
    if len(inner.subfolders) > 1 or name.lower() in WRAPPER_NAMES or name == folder.path.name or is_named_split:
        return inner
    return folder


def _holds_splits(folder: ImageFolder) -> bool:
    """One split word is not enough, since `train` is also a vehicle and `test_tube` is a class of ImageNet."""
    named = {name: split for name in folder.subfolders if (split := split_name(name)).word}
    if len(folder.subfolders) < 2 or not named:
        return False
    for first, second in combinations(named.values(), 2):
        if first.word != second.word and first.other_words == second.other_words:
            return True
    inner = {name: set(_unwrapped(subfolder).subfolders) for name, subfolder in folder.subfolders.items()}
    for name, split in named.items():
        others = [names for other, names in inner.items() if other != name]
        if any(_repeat(inner[name], names) for names in others):
            return True
        alone_has_classes = len(inner[name]) > 1 and all(len(names) < 2 for names in others)
        if alone_has_classes and (split.is_bare or len(named) > 1):
            return True
    return False


def _holds_splits_in_each_class(folder: ImageFolder) -> bool:
    """As in `cat/train`, `cat/test`, `dog/train` and `dog/test`."""
    classes = folder.subfolders.values()
    names = {name for subfolder in classes for name in subfolder.subfolders}
    if len(names) < 2 or not all(split_name(name).is_bare for name in names):
        return False
    # In `fold1/train/cat`, the classes come after the splits.
    splits = [split for subfolder in classes for split in subfolder.subfolders.values()]
    has_inner_classes = any(len(_unwrapped(split).subfolders) > 1 for split in splits)
    return all(subfolder.subfolders for subfolder in classes) and not has_inner_classes


def _repeat(first: set[str], second: set[str]) -> bool:
    """Whether two folders have much the same subfolders. One in common, such as `images`, means nothing."""
    shared = len(first & second)
    return shared > 1 and 2 * shared >= min(len(first), len(second))


def _refuse_repeated_subfolders(parent: ImageFolder) -> None:
    # The parent takes part too, because archives often hold a second copy of the data set inside the first.
    folders = [parent, *map(_unwrapped, parent.subfolders.values())]
    nested = [folder for folder in folders if len(folder.subfolders) > 1]
    subfolder_names = [(folder.path, set(folder.subfolders)) for folder in nested]
    for (first, first_names), (second, second_names) in combinations(subfolder_names, 2):
        if _repeat(first_names, second_names):
            raise LayerlensError(
                f"{first} and {second} both hold the folders {some(sorted(first_names & second_names))}, so it is "
                f"unclear which folders are the classes. Give one, such as {second}, as DATA, and any held-out one "
                "with --test. Or give a table of file names and labels as DATA."
            )


def open_class_folders(split: ImageSplit) -> Source:
    """Images outside any class folder are unlabelled. An empty folder is a class, so later ones keep their label."""
    parent = split.class_parent
    if not _holds_splits_in_each_class(parent):
        _refuse_repeated_subfolders(parent)
    classes = class_order(
        {entry.name for entry in os.scandir(parent.path) if entry.is_dir() and is_visible(entry.name)}
    )
    label_of = {}
    for label, name in enumerate(classes):
        if name in parent.subfolders:
            label_of.update(dict.fromkeys(parent.subfolders[name].files, label))
    labels = np.array([label_of.get(file, UNLABELLED) for file in split.files], np.int64)
    return image_source(str(parent.path), parent.root, split.files, labels, classes)


def image_source(
    name: str, root: Path, files: list[str], labels: np.ndarray, classes: tuple[str, ...] | None
) -> Source:
    """`files` are relative to `root`, and are the sample ids."""
    return Source(
        name=name,
        kind="images",
        ids=np.array(files, object),
        labels=labels,
        classes=classes,
        read_rows=lambda rows: (root / files[row] for row in rows),
        rows=np.arange(len(files)),
    )
