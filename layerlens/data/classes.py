"""Class maps: the same name gets the same label in every source, and the model's own where it has one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from layerlens.analysis.inputs import UNLABELLED
from layerlens.data.source import Source
from layerlens.errors import LayerlensError


def label_lookup(*namings: Sequence[str]) -> dict[str, int]:
    """Each name's label, over one or more ways of naming the same classes. Exact spellings come first."""
    exact = {name: label for names in namings for label, name in enumerate(names)}
    return {name.casefold(): label for name, label in exact.items()} | exact


def find_labels(names: Sequence[str], lookup: dict[str, int]) -> list[int | None]:
    return [lookup.get(name, lookup.get(name.casefold())) for name in names]


def relabel(source: Source, classes: Sequence[str], aliases: Sequence[Sequence[str]] = ()) -> Source:
    """`source` with labels that index `classes`. Each of `aliases` is another way to name them."""
    if source.classes is None:
        return source
    if any(list(names) == list(source.classes) for names in (classes, *aliases)):
        return replace(source, classes=tuple(classes))
    found = find_labels(source.classes, label_lookup(*aliases, classes))
    present = np.unique(source.labels[source.labelled])
    if unknown := [source.classes[label] for label in present if found[label] is None]:
        raise LayerlensError(
            f"{source.name} has the classes {_some(unknown)}, which are not among the {len(classes)} that "
            f"the model or the training data has: {_some(classes)}. Rename or remove them."
        )
    new_labels = np.array([*(label or 0 for label in found), UNLABELLED], np.int64)
    return replace(source, labels=new_labels[source.labels], classes=tuple(classes))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 6 else [*names[:4], "...", names[-1]])
