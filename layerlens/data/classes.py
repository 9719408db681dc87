"""Class maps: the same name gets the same label in every source, and the model's own where it has one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from layerlens.analysis.inputs import UNLABELLED, find_labels, label_lookup
from layerlens.data.source import Source
from layerlens.errors import LayerlensError, some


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
            f"{source.name} has the classes {some(unknown)}, which are not among the {len(classes)} that "
            f"the model or the training data has: {some(classes)}. Rename or remove them."
        )
    new_labels = np.array([*(label or 0 for label in found), UNLABELLED], np.int64)
    return replace(source, labels=new_labels[source.labels], classes=tuple(classes))
