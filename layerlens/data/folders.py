"""Images in a folder per class."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from layerlens.analysis.inputs import UNLABELLED
from layerlens.data.source import Source, class_order
from layerlens.errors import LayerlensError

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def subfolders(folder: Path) -> list[Path]:
    entries = os.scandir(folder)
    return sorted(Path(entry) for entry in entries if entry.is_dir() and is_visible(entry.name))


def files_below(folder: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """The paths, relative to `folder`, of visible files with these suffixes in any letter case."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(filter(is_visible, folders))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        yield from (prefix + name for name in sorted(files) if is_visible(name) and name.lower().endswith(suffixes))


def open_folder(folder: Path, id_prefix: str = "") -> Source:
    """Images directly in `folder`, outside any class folder, are unlabelled."""
    files = list(files_below(folder, IMAGE_SUFFIXES))
    if not files:
        raise LayerlensError(
            f"Found no images or Parquet files in {folder}. Expected a folder of images for each class."
        )
    classes = class_order({subfolder.name for subfolder in subfolders(folder)})
    label_of = {name: label for label, name in enumerate(classes)}
    return Source(
        name=str(folder),
        kind="images",
        ids=np.array([id_prefix + file for file in files], object),
        labels=np.array([label_of.get(file.partition("/")[0], UNLABELLED) for file in files], np.int64),
        classes=classes,
        read_rows=lambda rows: (folder / files[row] for row in rows),
        rows=np.arange(len(files)),
    )


def open_image(file: Path) -> Source:
    """One unlabelled image."""
    ids, labels = np.array([file.name], object), np.array([UNLABELLED])
    return Source(str(file), "images", ids, labels, (), lambda rows: iter([file] * len(rows)), np.arange(1))
