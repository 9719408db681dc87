"""Which key or column holds what, and in which order layers come. Where that is not evident, the user is asked."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from layerlens.errors import LayerlensError, require_choice, some

ALIASES = {
    "logits": ("logits", "logit", "probabilities", "probs", "logprobs", "outputs"),
    "labels": ("labels", "label", "truelabel", "truelabels", "ytrue", "y", "targets", "target", "groundtruth"),
    "prediction": ("prediction", "predictions", "predlabel", "predictedlabel", "predicted", "pred", "ypred"),
    "confidence": ("confidence", "confidences", "conf"),
    "split": ("split", "splits"),
    "cost": ("cost", "costs"),
    "layers": ("layers", "layer", "layernames", "exit"),
    "classes": ("classes", "classnames"),
    "ids": ("ids", "id", "sampleid", "sampleids"),
}


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def assign_roles(names: Iterable[str], chosen: Mapping[str, str], file: Path) -> dict[str, list[str]]:
    """The names under each role that the file has. `chosen` gives the user's own, several with commas between."""
    names = list(names)
    roles: dict[str, list[str]] = {}
    for role, listed in chosen.items():
        require_choice("role", role, ALIASES)
        for wanted in [listed] if listed in names else listed.split(","):
            if not (
                found := [name for name in names if name == wanted] or [n for n in names if plain(n) == plain(wanted)]
            ):
                raise LayerlensError(f"{file} has no `{wanted}`. It has: {some(names)}.")
            roles.setdefault(role, []).append(found[0])
    taken = {name for found in roles.values() for name in found}
    for role, aliases in ALIASES.items():
        if role not in roles and (found := [name for name in names if plain(name) in aliases and name not in taken]):
            if len(found) > 1:
                raise LayerlensError(
                    f"In {file}, the {role} could be {' or '.join(found)}. Choose with --key {role}=NAME."
                )
            roles[role] = found
    return roles


def numbered_order(names: Sequence[str]) -> list[str] | None:
    """Names that differ only in their numbers, in numeric order: text order would put layer10 before layer2."""
    if len({re.sub(r"\d+", "#", name) for name in names}) > 1 or not re.search(r"\d", names[0]):
        return None
    return sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def ask_for(role: str, names: Iterable[str], file: Path) -> LayerlensError:
    return LayerlensError(
        f"Cannot tell which of {some(names)} in {file} holds the {role}. Name it with --key {role}=NAME."
    )
