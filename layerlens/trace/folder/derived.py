"""Folders of tables and figures. Each has an index of the files that layerlens wrote, and from which trace."""

from collections.abc import Iterable
from pathlib import Path

from layerlens.files.access import read_json, write_json

INDEX = ".layerlens.json"
DERIVED_FOLDERS = ("tables", "figures")


def _index(folder: Path) -> dict[str, str]:
    index = read_json(folder / INDEX) if (folder / INDEX).exists() else {}
    return {name: origin for name, origin in index.items() if Path(name).name == name}


def our_files(folder: Path) -> set[str]:
    return set(_index(folder))


def current_files(folder: Path, origin: str) -> list[Path]:
    """The files in `folder` that were made from `origin`."""
    names = [name for name, made_from in _index(folder).items() if made_from == origin]
    return [folder / name for name in names if (folder / name).exists()]


def record_files(folder: Path, names: Iterable[str], origin: str, outdated: Iterable[str] = ()) -> None:
    """Note that `names` now come from `origin`. Delete our `outdated` files, and those of any earlier origin."""
    index = _index(folder)
    index |= dict.fromkeys(index.keys() & set(outdated), "outdated") | dict.fromkeys(names, origin)
    for name in [name for name, made_from in index.items() if made_from != origin]:
        (folder / name).unlink(missing_ok=True)
        del index[name]
    write_json(index, folder / INDEX)


def discard_derived(run: Path, folders: Iterable[str] = DERIVED_FOLDERS) -> None:
    for folder in folders:
        for index in (run / folder).rglob(INDEX):
            record_files(index.parent, [], origin="")
