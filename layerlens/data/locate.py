"""Finds the training and held-out sources that a DATA argument stands for."""

import re
from collections.abc import Callable
from pathlib import Path

from layerlens.data.folders import IMAGE_SUFFIXES, files_below, open_folder, open_image, subfolders
from layerlens.data.hub import download_data
from layerlens.data.parquet import open_parquet
from layerlens.data.source import Source
from layerlens.errors import LayerlensError
from layerlens.progress import note

HELD_OUT_NAMES = ("test", "val", "validation", "valid")
SPLIT_NAMES = ("train", *HELD_OUT_NAMES)

# Takes the feature columns to read, if they are settled already.
Opener = Callable[[list[str] | None], Source]


def open_data(
    data: str | Path,
    test: str | Path | None = None,
    *,
    label: str | None = None,
    target: str | None = None,
    columns: list[str] | None = None,
) -> tuple[Source, Source | None]:
    """The main source, and the held-out one if DATA has one or `test` names one."""
    if label and target:
        raise LayerlensError("Give --label for classes or --target for regression, not both.")
    parts = _parts(_local(data), label, target)
    if test is None and not ("train" in parts and len(parts) > 1):
        return _held_out(parts, columns), None
    main = parts.get("train", next(iter(parts.values())))(columns)
    held_out = _held_out(parts if test is None else _parts(_local(test), label, target), main.columns)
    if held_out.kind != main.kind:
        raise LayerlensError(f"{main.name} holds {main.kind}, but {held_out.name} holds {held_out.kind}.")
    return main, held_out


def _held_out(parts: dict[str, Opener], columns: list[str] | None) -> Source:
    """Benchmarks often publish `test` without labels, and then `val` is the held-out set."""
    names = [name for name in HELD_OUT_NAMES if name in parts] or list(parts)
    for name in names:
        if (source := parts[name](columns)).labelled.any():
            break
    if unused := names[names.index(name) + 1 :]:
        note(f"The held-out data is `{name}`. To use `{unused[0]}` instead, give its own path.")
    return source


def _local(data: str | Path) -> Path:
    if str(data).startswith("hf:/"):
        return _local(download_data(str(data)))
    path = Path(data).expanduser()
    if not path.exists():
        raise LayerlensError(f"There is no data at {path}. Give a folder, a Parquet file or hf://datasets/owner/name.")
    return path


def _parts(path: Path, label: str | None, target: str | None) -> dict[str, Opener]:
    """The sources in `path` by split name, or the whole of it under the name ''."""

    def tables(files: list[Path], root: Path) -> Opener:
        return lambda columns: open_parquet(files, root, label, target, columns)

    def images(folder: Path, id_prefix: str) -> Opener:
        return lambda _: open_folder(folder, id_prefix)

    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        return {"": lambda _: open_image(path)}
    if path.is_file():
        return {"": tables([path], path.parent)}
    if files := list(files_below(path, (".parquet", ".pq"))):
        return {name: tables([path / file for file in group], path) for name, group in _by_split(files).items()}
    if target:
        raise LayerlensError(f"--target names a column, but {path} holds no Parquet files.")
    folders = subfolders(path)
    splits = {folder.name.lower(): folder for folder in folders if folder.name.lower() in SPLIT_NAMES}
    # A lone `train` among other folders is a class of vehicle.
    if len(splits) > 1 or (splits and len(folders) == 1):
        return {name: images(folder, f"{folder.name}/") for name, folder in splits.items()}
    return {"": images(path, "")}


def _by_split(files: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for file in files:
        words = re.split(r"[^a-z]+", file.lower())
        groups.setdefault(next((word for word in reversed(words) if word in SPLIT_NAMES), ""), []).append(file)
    if len(groups) > 1:
        groups.pop("", None)
    for name, group in groups.items():
        if name and len(folders := sorted({str(Path(file).parent) for file in group})) > 1:
            raise LayerlensError(f"Found {name} files in several folders: {', '.join(folders)}. Give one of them.")
    return groups
