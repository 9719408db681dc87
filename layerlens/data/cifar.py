"""The original CIFAR-10 and CIFAR-100 files, in their binary version."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from layerlens.analysis.inputs import as_labels
from layerlens.data.features import row_ids
from layerlens.data.source import Source
from layerlens.errors import LayerlensError
from layerlens.files.access import reading

CIFAR_10_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
CIFAR_100_FILES = ("train.bin", "test.bin")
PICKLED_FILES = ("data_batch_1", "test_batch", "meta")
# The file of class names for each byte that precedes an image.
CIFAR_10_LABELS = {"label": "batches.meta.txt"}
CIFAR_100_LABELS = {"coarse_label": "coarse_label_names.txt", "fine_label": "fine_label_names.txt"}
IMAGE_BYTES = 3 * 32 * 32
# Before raw pixels, this makes an image file that costs nothing to encode.
PPM_HEADER = b"P6 32 32 255\n"


def cifar_groups(files: list[str]) -> dict[str, list[str]]:
    """The CIFAR batches among `files`, under names such as `folder/train` and `folder/test`."""
    groups: dict[str, list[str]] = {}
    for file in map(PurePosixPath, files):
        if file.name in CIFAR_10_FILES + CIFAR_100_FILES:
            split = "test" if file.name.startswith("test") else "train"
            groups.setdefault(str(file.with_name(split)), []).append(str(file))
    return groups


def refuse_pickled_cifar(path: Path, files: list[str]) -> None:
    if any(PurePosixPath(file).name in PICKLED_FILES for file in files):
        raise LayerlensError(
            f"{path} looks like the Python version of CIFAR. Its files are pickles, which can run code, so they are "
            "never opened. Give hf://datasets/uoft-cs/cifar10 or hf://datasets/uoft-cs/cifar100 as DATA, or unpack the "
            "binary version from https://www.cs.toronto.edu/~kriz/cifar.html and give its folder."
        )


def open_cifar(root: Path, files: list[str], label: str | None) -> Source:
    """`files` are relative to `root`. `label` chooses between CIFAR-100's `fine_label` and `coarse_label`."""
    first = root / files[0]
    name_files = CIFAR_10_LABELS if first.name in CIFAR_10_FILES else CIFAR_100_LABELS
    kinds = list(name_files)
    label = label or kinds[-1]
    if label not in kinds:
        raise LayerlensError(f"{first} has no label {label!r}. Name one of {', '.join(kinds)} with --label.")
    batches = [_records(root / file, len(kinds)) for file in files]
    values = np.concatenate([batch[:, kinds.index(label)] for batch in batches])
    classes = _class_names(first.with_name(name_files[label]), int(values.max()) + 1)
    return Source(
        name=str(first),
        kind="images",
        ids=row_ids(files, [len(batch) for batch in batches]),
        labels=as_labels(values, None, len(classes)),
        classes=classes,
        read_rows=partial(_read_rows, batches),
        rows=np.arange(len(values)),
    )


def _records(file: Path, label_bytes: int) -> np.ndarray:
    with reading(file):
        return np.memmap(file, np.uint8, "r").reshape(-1, label_bytes + IMAGE_BYTES)


def _class_names(file: Path, count: int) -> tuple[str, ...]:
    if not file.exists():
        return tuple(map(str, range(count)))
    with reading(file):
        return tuple(file.read_text(encoding="utf-8").split())


def _read_rows(batches: list[np.ndarray], rows: np.ndarray) -> Iterator[bytes]:
    start = 0
    for batch in batches:
        for row in rows[(start <= rows) & (rows < start + len(batch))]:
            channels = batch[row - start, -IMAGE_BYTES:].reshape(3, -1)
            yield PPM_HEADER + channels.T.tobytes()
        start += len(batch)
