"""Class names in a file of their own: one per line, a table, JSON or an array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layerlens.errors import LayerlensError
from layerlens.importers.bundles import BUNDLE_SUFFIXES, read_bundle
from layerlens.importers.roles import ask_for
from layerlens.importers.side_tables import read_json_text, read_side_table, split_pairs, without_heading
from layerlens.tabular.chunks import Chunk
from layerlens.tabular.columns import whole_number
from layerlens.tabular.names import ALIASES, ROW_INDEX, find_column, plain
from layerlens.tabular.text import format_suffix
from layerlens.trace.arrays import as_texts

# The likeliest first.
NAME_HEADINGS = (*ALIASES["classes"], "classname", "name", "names", "labelname", "displayname", "class", "label")
NAME_HEADINGS += ("labels", "category", "categories")
NUMBER_HEADINGS = ("classid", "classindex", "classidx", "labelid", "index", "idx", "id", "label", "class", "target")


@dataclass(frozen=True)
class ClassFile:
    """`names` are in the order of the logits. `aliases` are the file's other ways to name them, such as ids from 1."""

    names: list[str]
    aliases: list[list[str]] = field(default_factory=list)


def read_class_file(file: Path, chosen: str | None, count: int | None) -> ClassFile:
    """`chosen` is the user's name for its key or column, and `count` is the number of classes, if that is known."""
    if format_suffix(file) == ".json":
        return _from_json(read_json_text(file), chosen, file)
    if format_suffix(file) in BUNDLE_SUFFIXES:
        content = read_bundle(file)
        name = next(iter(content)) if len(content) == 1 else find_column(content, "classes", chosen, where=file)
        if name is None:
            raise ask_for("classes", content, file)
        return ClassFile(as_texts(content[name]).tolist())
    table = read_side_table(file, [*NAME_HEADINGS, *NUMBER_HEADINGS, *([chosen] if chosen else [])], count)
    if not isinstance(table, Chunk):
        return _numbered_or_plain(_from_lines(table, chosen, count, file), file)
    columns = {name: ["" if v is None else str(v) for v in values] for name, values in table.cells.to_pydict().items()}
    if len(table.cells) == 1:
        return ClassFile([values[0] for values in columns.values()])
    return _from_columns(columns, chosen, file)


def _from_lines(lines: list[str], chosen: str | None, count: int | None, file: Path) -> list[str]:
    names = [line for line in without_heading(lines, [*NAME_HEADINGS, plain(chosen or "name")], count) if line]
    filled = [line for line in lines if line]
    if len(filled) == count != len(names):
        raise LayerlensError(
            f"{file} has {len(names)} classes below `{filled[0]}`, but the logits have {count}. "
            f"If `{filled[0]}` is a class too, put the line `classes` above it."
        )
    # pandas heads a Series that has no name with 0.
    if names[:1] == ["0"] and format_suffix(file) == ".csv":
        is_odd_one_out = "0" in names[1:] or all(whole_number(name) is None for name in names[1:])
        if is_odd_one_out if count is None else len(names) == count + 1:
            return names[1:]
    return names


def _numbered_or_plain(lines: list[str], file: Path) -> ClassFile:
    """`2 cat` is class 2, but `2 stars` beside `3 stars` is a name."""
    if pairs := split_pairs(lines):
        numbers, names = pairs
        counted = [list(map(str, range(first, first + len(names)))) for first in (0, 1)]
        if len(set(names)) == len(names) and any(set(numbers) == set(each) for each in counted):
            return _from_columns({"id": numbers, "name": names}, None, file)
    return ClassFile(lines)


def _from_json(content: Any, chosen: str | None, file: Path) -> ClassFile:
    if isinstance(content, dict):
        usual = (chosen, "id2label", "label2id", "class_to_idx", "label_names", "classes", "names", "categories")
        content = next((content[key] for key in usual if isinstance(content.get(key), dict | list)), content)
    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        return _from_columns({key: [str(row.get(key, "")) for row in content] for key in content[0]}, chosen, file)
    if isinstance(content, list) and not any(isinstance(name, dict | list) for name in content):
        return ClassFile(list(map(str, content)))
    if isinstance(content, dict) and content:
        keys, values = tuple(content), list(content.values())
        if all(isinstance(value, int) for value in values) and min(values) in (0, 1):
            return _from_columns({"id": list(map(str, values)), "name": keys}, None, file)
        if all(whole_number(key) is not None for key in keys):
            # ImageNet's index gives each class as [n01440764, tench].
            rows = [value if isinstance(value, list) and value else [value] for value in values]
            columns = {"name": [str(row[-1]) for row in rows], "synset": [str(row[0]) for row in rows]}
            return _from_columns({"id": keys, **columns}, None, file)
    raise LayerlensError(f'{file} must hold a list of the classes, or an object such as {{"0": "cat", "1": "dog"}}.')


def _from_columns(columns: Mapping[str, Sequence[str]], chosen: str | None, file: Path) -> ClassFile:
    numeric = [name for name, texts in columns.items() if None not in map(whole_number, texts)]
    worded = [name for name in columns if name not in numeric]
    named = (
        find_column(columns, "classes", chosen, where=file) if chosen else _likeliest(worded or numeric, NAME_HEADINGS)
    )
    named = named or (worded or numeric)[-1]
    counters = [name for name in numeric if name != named]
    unheaded = [name for name in counters if name in (ROW_INDEX, "0", "1")]
    number = _likeliest(counters, NUMBER_HEADINGS) or next(iter(unheaded or counters), None)
    order = list(range(len(columns[named])))
    others = [name for name in worded if name != named]
    if number is not None:
        numbers = [whole_number(text) or 0 for text in columns[number]]
        is_count = sorted(numbers) in (order, [at + 1 for at in order])
        if not is_count and plain(number) in NUMBER_HEADINGS and numbers != sorted(set(numbers)):
            raise LayerlensError(
                f"`{number}` in {file} is out of order and does not count the classes, so it does not show the order "
                "of the logits. Number the classes from 0, or list only their names, in order."
            )
        if is_count:
            order.sort(key=numbers.__getitem__)
        if min(numbers) != 0 or not is_count:
            others += [number] if is_count or plain(number) in NUMBER_HEADINGS else []
    if not all(columns[named]):
        raise LayerlensError(f"A class in {file} has no `{named}`.")
    names, *aliases = ([columns[name][at] for at in order] for name in (named, *others))
    return ClassFile(names, aliases)


def _likeliest(names: Sequence[str], headings: Sequence[str]) -> str | None:
    return next((name for heading in headings for name in names if plain(name) == heading), None)
