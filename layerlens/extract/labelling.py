"""Settles which classes a trace has, in which order, and whether the model's own outputs are about them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from timm.utils import natural_key

from layerlens.analysis.chance import is_at_chance
from layerlens.analysis.inputs import find_labels, label_lookup
from layerlens.data.classes import relabel
from layerlens.data.source import Source
from layerlens.errors import LayerlensError, some
from layerlens.progress import note

Classes = tuple[str, ...]

# Lists of the same classes can spell a few of them differently.
MOSTLY = 0.9


@dataclass(frozen=True)
class Labelling:
    """`sources` share one list of classes. `orders` are the ways in which the model's outputs may be those classes.

    There is no order if the model has other classes, and there are several if only its answers can tell.
    """

    sources: list[Source]
    orders: list[Classes]


def settle_classes(
    sources: Sequence[Source], outputs: int, namings: Sequence[Sequence[str]], required: bool
) -> Labelling:
    """`outputs` counts the classes that the model tells apart, and `namings` are its ways of naming them.

    If the model's classes are `required`, data with others is refused.
    """
    if sources[0].classes is None:
        return Labelling(list(sources), [])
    numbers = tuple(map(str, range(outputs)))
    if outputs and not namings and not _used(sources) and len(sources[0].classes) != outputs:
        return Labelling([relabel(source, numbers) for source in sources], [numbers])
    if namings:
        renamed = [_respelled(source, namings) for source in sources]
        unknown = _unknown(_used(renamed), namings)
        if required or not unknown:
            return Labelling([relabel(source, namings[0], namings[1:]) for source in renamed], [tuple(namings[0])])
        if len(unknown) < len(_used(renamed)) / 2 and len(sources[0].classes) != outputs:
            note(f"The model has no class named {some(unknown)}, so its own classifier is not used.")

    classes = _shared_classes(sources)
    shared = [relabel(source, classes) for source in sources]
    if namings and classes == numbers:
        return Labelling([relabel(source, namings[0], [numbers]) for source in shared], [tuple(namings[0])])
    if outputs and len(classes) == outputs:
        return Labelling(shared, _usual_orders(shared[0]))
    if not required:
        return Labelling(shared, [])
    if not _used(sources) <= set(numbers):
        raise LayerlensError(
            f"The model's exits tell {outputs} classes apart, but {sources[0].name} has {len(classes)} classes "
            f"({some(classes)}). Labels must count from 0, and match the model. For numeric targets, use --target."
        )
    return Labelling([relabel(source, numbers) for source in sources], [numbers])


def _used(sources: Sequence[Source]) -> set[str]:
    names = set()
    for source in sources:
        assert source.classes is not None
        names |= {source.classes[label] for label in np.unique(source.labels[source.labelled])}
    return names


def _unknown(names: set[str], namings: Sequence[Sequence[str]]) -> list[str]:
    ordered = sorted(names)
    labels = find_labels(ordered, label_lookup(*namings))
    return [name for name, label in zip(ordered, labels, strict=True) if label is None]


def _respelled(source: Source, namings: Sequence[Sequence[str]]) -> Source:
    """Under the model's names, if it lists the model's classes in the model's order."""
    classes = source.classes or ()
    labels = find_labels(classes, label_lookup(*namings))
    in_place = sum(label == position for position, label in enumerate(labels))
    elsewhere = sum(label not in (None, position) for position, label in enumerate(labels))
    if len(classes) == len(namings[0]) and in_place >= MOSTLY * len(classes) and elsewhere <= len(classes) // 100:
        return relabel(source, namings[0], [classes])
    return source


def _shared_classes(sources: Sequence[Source]) -> Classes:
    """The first source's. Unnamed labels mean the same in every source, even if the first lacks the highest."""
    listed = [source.classes or () for source in sources]
    if all(classes == tuple(map(str, range(len(classes)))) for classes in listed):
        return max(listed, key=len)
    return listed[0] or listed[-1]


def _usual_orders(source: Source) -> list[Classes]:
    """A loader's labels are the user's own. Names were sorted by whatever trained the model."""
    classes = source.classes or ()
    if source.kind == "tensors":
        return [classes]
    as_torchvision_sorts, as_timm_sorts = sorted(classes), sorted(classes, key=natural_key)
    return list(dict.fromkeys([classes, tuple(as_torchvision_sorts), tuple(as_timm_sorts)]))


def borne_out(orders: Sequence[Classes], source: Source, prediction: np.ndarray) -> Classes:
    """The order in which the model's `prediction` for `source` is clearly most often right."""
    labels = [relabel(source, order).labels for order in orders]
    right = [prediction == each for each in labels]
    best = int(np.argmax([each.sum() for each in right]))
    if is_at_chance(prediction, labels[best]):
        return orders[0]
    for rival in set(range(len(orders))) - {best}:
        wins, losses = (right[best] & ~right[rival]).sum(), (right[rival] & ~right[best]).sum()
        if wins - losses < 2 * np.sqrt(max(wins + losses, 1)):
            raise LayerlensError(
                f"The model's answers do not show whether its classes are in the order {some(orders[best])}, or "
                f"{some(orders[rival])}. Give them in the model's order with --classes."
            )
    if best:
        note(f"The model's answers show that its classes are in the order {some(orders[best])}.")
    return orders[best]
