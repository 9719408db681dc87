"""Finds the training and held-out sources that a DATA argument stands for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from layerlens.data.answers import Answers, no_answers
from layerlens.data.cifar import cifar_groups, open_cifar, refuse_pickled_cifar
from layerlens.data.features import open_text_features
from layerlens.data.folders import ImageFolder, files_below, image_source, image_splits, is_image, is_visible
from layerlens.data.hub import download_data
from layerlens.data.image_parts import folder_parts, table_parts, tables_of_images
from layerlens.data.image_tables import read_image_table
from layerlens.data.parquet import holds_inputs, open_parquet
from layerlens.data.parts import Part, choose, choose_held_out, choose_main
from layerlens.data.source import Source
from layerlens.data.split_names import SplitName, shard_group, split_name
from layerlens.data.texts import open_texts
from layerlens.errors import LayerlensError
from layerlens.progress import note
from layerlens.tabular.kept import Kept
from layerlens.tabular.reading import PARQUET_SUFFIXES, is_table
from layerlens.tabular.text import format_suffix

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")


def open_data(
    data: str | Path,
    test: str | Path | None = None,
    *,
    label: str | None = None,
    target: str | None = None,
    columns: list[str] | None = None,
    text: Sequence[str] | None = None,
    keep: str | Sequence[str] = (),
    group: str | None = None,
    to_fit: bool = False,
) -> tuple[Source, Source | None]:
    """The main source, and the held-out one if `data` has one or `test` names one.

    Parameters
    ----------
    data
        A folder, a file, a pattern of file names or an `hf://` address, in a form that docs/data.md describes.
    test
        Held-out data, in any of the same forms. It replaces the held-out part of `data`.
    label
        The column of classes, where that is not evident.
    target
        The column of numbers to predict, for regression.
    columns
        The feature columns of a table, in the model's order. By default, all that are numeric.
    text
        For a model that takes text: the columns that hold it, or an empty list to find them. Otherwise None.
    keep, group
        The columns that travel with the samples, and the one that names their groups.
    to_fit
        Whether the labels will be learnt. Then class folders beside a table's only column are asked about. The
        commands that use a finished run take the folders, since `extract` may have been told to keep that column.
    """
    if label and target:
        raise LayerlensError("Give --label for classes or --target for regression, not both.")
    answers = Answers(label, target, kept=Kept.of(keep, group), to_fit=to_fit)
    path = _local(data)
    parts = _parts(path, answers, columns, text)
    if test is None:
        main, held_out = choose(path, parts, columns)
    else:
        main = choose_main(path, parts, columns)
        test_path = _local(test)
        test_answers = replace(answers, implied=parts[0].implied_label, may_imply=False)
        held_out = choose_held_out(test_path, _parts(test_path, test_answers, main.columns, text), main.columns)
    if held_out is not None and held_out.kind != main.kind:
        raise LayerlensError(f"{main.name} holds {main.kind}, but {held_out.name} holds {held_out.kind}.")
    for source in (main, held_out):
        if answers.kept and source is not None and source.kept is None:
            raise answers.kept.refusal(source.name)
    return main, held_out


def _local(data: str | Path) -> Path:
    return download_data(str(data)) if str(data).startswith("hf:/") else Path(data).expanduser()


def _parts(path: Path, answers: Answers, columns: list[str] | None, text: Sequence[str] | None) -> list[Part]:
    if text is not None and path.is_file():
        return [_table_part(path.name, path.parent, [path.name], answers, text)]
    if text is not None and path.is_dir():
        if not (tables := _data_tables(path, list(files_below(path)))):
            raise LayerlensError(f"The model takes text, but {path} has no table, nor train.txt or test.txt.")
        return _table_parts(path, list(filter(_is_parquet, tables)) or tables, answers, text)
    if path.is_dir():
        return _parts_of_folder(path, list(files_below(path)), answers, columns)
    if path.is_file():
        return _parts_of_file(path, answers, columns)
    matches = path.parent.glob(path.name) if "*" in path.name and "**" not in path.name else []
    files = sorted(file.name for file in matches if file.is_file() and is_visible(file.name))
    if not files:
        raise LayerlensError(f"There is no data at {path}. Give a folder, a table or hf://datasets/owner/name.")
    is_one_split = len({split_name(shard_group(file)).word for file in files}) == 1
    if is_one_split and all(map(is_table, files)):
        return [_table_part(path.name, path.parent, files, answers, text)]
    if text is not None:
        return _table_parts(path.parent, files, answers, text)
    return _parts_of_folder(path.parent, files, answers, columns)


def _parts_of_file(path: Path, answers: Answers, columns: list[str] | None) -> list[Part]:
    root = path.parent
    if is_image(path.name):
        image = image_source(str(path), root, [path.name], *Answers().read(no_answers(1)))
        return [Part(path.name, SplitName(), lambda _: image)]
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        raise LayerlensError(f"{path} is an archive. Unpack it, and give the folder.")
    if cifar_groups([path.name]):
        return _cifar_parts(root, [path.name], answers)
    refuse_pickled_cifar(path, [path.name])

    def images() -> ImageFolder:
        return ImageFolder(root, list(filter(is_image, files_below(root))))

    may_name_images = not columns and is_table(path) and not (_is_parquet(path.name) and holds_inputs(path))
    if may_name_images and (table := read_image_table(root, path.name, images)):
        return table_parts(table, answers)
    return [_table_part(path.name, root, [path.name], answers)]


def _parts_of_folder(root: Path, files: list[str], answers: Answers, columns: list[str] | None) -> list[Part]:
    """`files` are relative to `root`."""
    images = ImageFolder(root, list(filter(is_image, files)))
    tables = _data_tables(root, files)
    parquet = list(filter(_is_parquet, tables))
    if images.files and not (columns and tables) and not any(holds_inputs(root / file) for file in parquet):
        image_tables = tables_of_images(images, tables)
        if image_tables or not _are_features(tables, images, answers):
            if answers.target and not image_tables:
                raise LayerlensError(f"--target names a column, but {root} holds no table.")
            return folder_parts(images, image_tables, answers)
    if tables:
        return _table_parts(root, parquet or tables, answers)
    if cifar_groups(files):
        return _cifar_parts(root, files, answers)
    refuse_pickled_cifar(root, files)
    archives = [file for file in files if file.lower().endswith(ARCHIVE_SUFFIXES)]
    remedy = f"Unpack {archives[0]} first." if archives else "Expected a folder of images for each class, or a table."
    raise LayerlensError(f"Found no images or tables in {root}. {remedy}")


def _data_tables(root: Path, files: list[str]) -> list[str]:
    """Without a competition's sample submission, whose labels are made up, and without notes such as README.txt."""
    tables = []
    for file in filter(is_table, files):
        stem = PurePosixPath(file).stem
        is_list = split_name(stem).word or stem.lower() in ("labels", "annotations")
        if "submission" in stem.lower():
            note(f"{root / file} is not used, since it is a submission.")
        elif is_list or format_suffix(Path(file)) != ".txt":
            tables.append(file)
    return tables


def _are_features(tables: list[str], images: ImageFolder, answers: Answers) -> bool:
    """Whether tables that name no images are the data, and the images only illustrate it."""
    if any(map(_is_parquet, tables)) or (tables and answers.target):
        return True
    has_training_table = any(split_name(shard_group(file)).is_training for file in tables)
    has_layout = any(split.split.word or len(split.class_parent.subfolders) > 1 for split in image_splits(images))
    return has_training_table and not has_layout


def _is_parquet(file: str) -> bool:
    return file.lower().endswith(PARQUET_SUFFIXES)


def _table_parts(root: Path, files: list[str], answers: Answers, text: Sequence[str] | None = None) -> list[Part]:
    """Files that differ only in their shard number are one part. So are all Parquet files with no split word."""
    groups: dict[tuple[str, str], list[str]] = {}
    for file in files:
        name = shard_group(file) or ("" if _is_parquet(file) else file)
        groups.setdefault((name, "" if _is_parquet(file) else format_suffix(Path(file))), []).append(file)
    parts = []
    for (name, _), group in groups.items():
        split = split_name(name)
        shown = group[0] if len(group) == 1 else f"{group[0]} and {len(group) - 1:,} more"
        part_answers = replace(answers, may_be_absent=split.is_held_out and len(groups) > 1)
        parts.append(replace(_table_part(shown, root, group, part_answers, text), split=split))
    return parts


def _table_part(name: str, root: Path, files: list[str], answers: Answers, text: Sequence[str] | None = None) -> Part:
    if text is not None:
        return Part(name, SplitName(), partial(open_texts, root, files, answers, text))
    is_parquet = not is_table(files[0]) or _is_parquet(files[0])
    return Part(name, SplitName(), partial(open_parquet if is_parquet else open_text_features, root, files, answers))


def _cifar_parts(root: Path, files: list[str], answers: Answers) -> list[Part]:
    if answers.target:
        raise LayerlensError(f"--target names a column, but {root} holds no table.")

    def part(name: str, batches: list[str]) -> Part:
        return Part(name, split_name(name), lambda _: open_cifar(root, batches, answers.label))

    return [part(name, batches) for name, batches in cifar_groups(files).items()]
