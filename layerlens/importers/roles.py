"""Which key or column holds what, as far as names can tell."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from layerlens.errors import LayerlensError, require_choice, some
from layerlens.importers.ordering import numbered_order
from layerlens.tabular.kept import Kept
from layerlens.tabular.names import ALIASES, ROW_INDEX, columns_for, find_column, plain

ROLES = ("logits", "labels", "prediction", "confidence", "split", "cost", "layers", "classes", "ids")
NONE = "none"


def assign_roles(names: Iterable[str], chosen: Mapping[str, str], file: Path) -> dict[str, list[str]]:
    """The names under each role that the file has, except ids that the user did not choose.

    `chosen` gives the user's own names: several with commas between, a pattern with *, or `none`.
    """
    names = list(names)
    roles = {}
    for role, listed in chosen.items():
        require_choice("role", role, ROLES)
        if listed != NONE:
            roles[role] = _chosen(names, role, listed, file)
    free = unassigned(names, roles)
    for role in ROLES:
        if role in chosen or role == "ids":
            continue
        fitting = columns_for(free, role)
        # Probabilities that are saved beside logits say nothing more.
        raw = [name for name in fitting if role == "logits" and "logit" in name.lower()]
        if found := find_column(raw or fitting, role, where=file):
            roles[role] = [found]
    return roles


def open_to_roles(names: Iterable[str], kept: Kept, chosen: Mapping[str, str]) -> list[str]:
    """Without the columns that are only to be kept, so that `age` or `score` is not taken for an output."""
    named = {plain(name) for listed in chosen.values() for name in listed.split(",")}
    named.update(*(ALIASES[role] for role in ("labels", "prediction", "confidence", "split", "layers")))
    ids = ALIASES["ids"] + ALIASES["file"]
    return [
        name
        for name in names
        if name not in kept or plain(name) in named or (plain(name) in ids and not kept.is_group(name))
    ]


def _chosen(names: list[str], role: str, listed: str, file: Path) -> list[str]:
    found = []
    for wanted in [listed] if listed in names else listed.split(","):
        matching = [name for name in names if "*" in wanted and fnmatchcase(name, wanted)]
        matching = matching or [str(find_column(names, role, wanted, where=file))]
        found += numbered_order(matching) or matching
    return found


def is_counter(name: str) -> bool:
    """Each table may have numbered its own rows, so such a column need not identify a sample."""
    return name == ROW_INDEX or plain(name) in ("index", "idx", "row", "level0")


def named_ids(names: Iterable[str], file: Path) -> str | None:
    return find_column([name for name in names if not is_counter(name)], "ids", where=file)


def unassigned(names: Iterable[str], roles: Mapping[str, Sequence[str]]) -> list[str]:
    taken = {name for found in roles.values() for name in found}
    return [name for name in names if name not in taken]


def ask_for(role: str, names: Iterable[str], file: Path) -> LayerlensError:
    listed = some(name for name in names if name != ROW_INDEX)
    return LayerlensError(f"Cannot tell which of {listed} in {file} holds the {role}. Name it with --key {role}=NAME.")
