"""Settles which classes a trace has: the model's own where the data's are among them, else the data's."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from layerlens.analysis.inputs import find_labels, label_lookup
from layerlens.data.classes import relabel
from layerlens.data.source import Source
from layerlens.errors import LayerlensError
from layerlens.models.tapped import TappedModel
from layerlens.trace.outputs import are_probabilities


def settle_classes(
    sources: Sequence[Source], tapped: TappedModel, namings: list[list[str]] | None
) -> tuple[list[Source], bool]:
    """The sources under one class map, and whether that map is the model's own."""
    main = sources[0]
    if main.classes is None:
        return list(sources), False
    width = tapped.outputs[0][0].numel()
    numbers = [str(label) for label in range(width)]
    used = {source.classes[at] for source in sources if source.classes for at in np.unique(source.labels) if at >= 0}
    if namings and (tapped.has_exits or (used and None not in find_labels(list(used), label_lookup(*namings)))):
        return [relabel(source, namings[0], namings[1:]) for source in sources], True
    if list(main.classes) == numbers or (tapped.has_exits and used <= set(numbers)):
        return [relabel(source, namings[0] if namings else numbers, [numbers]) for source in sources], True
    if tapped.has_exits and len(main.classes) != width:
        raise LayerlensError(
            f"The model's exits give {width} logits, but {main.name} has {len(main.classes)} classes "
            f"({main.classes[0]} to {main.classes[-1]}). Labels must count from 0, and match the model."
        )
    # Unnamed labels that count from 0 mean the same in every source, even if the first lacks the highest.
    counted = [
        source.classes for source in sources if source.classes == tuple(map(str, range(len(source.classes or ()))))
    ]
    classes = max(counted, key=lambda names: len(names or ())) if len(counted) == len(sources) else main.classes
    own = namings is None and len(main.classes) == width
    return [relabel(source, classes or ()) for source in sources], own


def exits_are_raw(outputs: Sequence[Tensor]) -> bool:
    """False for exits that end in log-softmax. Exits that are no logits at all are refused."""
    rows = [output.float().cpu().numpy() for output in outputs]
    if rows[0].ndim != 2 or rows[0].shape[1] < 2:
        raise LayerlensError(
            "Each exit gives one number per sample, but a classifier needs a logit for each class, also for two. "
            "For numeric targets, use --target (regression=True with a DataLoader)."
        )
    if any(map(are_probabilities, rows)):
        raise LayerlensError("The model's exits return probabilities. Return the logits from before the softmax.")
    return not any(are_probabilities(layer, logs=True) for layer in rows)
