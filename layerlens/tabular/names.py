"""The usual names of columns and keys, and what each holds."""

import re
from collections.abc import Iterable

from layerlens.errors import LayerlensError, some

# What a column with no name is called: the index that pandas and R write before the others.
ROW_INDEX = "Unnamed: 0"

# In their `plain` form.
ALIASES = {
    role: tuple(names.split())
    for role, names in {
        "logits": "logits logit probabilities probs probas logprobs outputs scores",
        "labels": "labels label truelabel truelabels ytrue y targets target groundtruth gt trueclass actual "
        "labelids finelabel class",
        "prediction": "prediction predictions predlabel predictedlabel predicted pred preds ypred predclass "
        "predictedclass",
        "confidence": "confidence confidences conf",
        "split": "split splits",
        "cost": "cost costs",
        "layers": "layers layer layernames exit",
        "classes": "classes classnames",
        "ids": "ids id sampleid sampleids index idx",
        "file": "filename filenames file files fname path paths filepath image img imageid imagename imagepath "
        "imagefile imgid imgname imgpath",
        "text": "text sentence",
    }.items()
}
# These hold a role only if no other column does: `class` beside `label` is its name, and `index` beside `id` a counter.
SECOND_CHOICES = ("class", "finelabel", "index", "idx", "image", "img", "imageid", "imgid", "scores")


def plain(name: str) -> str:
    """Without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def columns_for(names: Iterable[str], role: str) -> list[str]:
    """The names that fit a role of `ALIASES` best."""
    fitting = [name for name in names if plain(name) in ALIASES[role]]
    return [name for name in fitting if plain(name) not in SECOND_CHOICES] or fitting


def find_column(
    names: Iterable[str],
    role: str,
    chosen: str | None = None,
    *,
    option: str | None = None,
    where: object = "the table",
) -> str | None:
    """The column that holds a role, or None. Where several fit, the user is asked.

    Parameters
    ----------
    names : the table's columns.
    role : a key of `ALIASES`.
    chosen : the name that the user gave, in any letter case. It must be there.
    option : how the user chooses, for the message. By default `--key ROLE=NAME`.
    where : the file, for messages.
    """
    names = list(names)
    if chosen is None:
        found = columns_for(names, role)
    else:
        found = [chosen] if chosen in names else [name for name in names if plain(name) == plain(chosen)]
        if not found:
            raise LayerlensError(f"There is no `{chosen}` in {where}. It has: {some(names)}.")
    if len(found) > 1:
        option = option or f"--key {role}=NAME"
        raise LayerlensError(f"In {where}, the {role} could be {' or '.join(found)}. Choose with {option}.")
    return found[0] if found else None
