"""Columns that come one per class, such as logit_0 or cat_prob, and what their names say."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from layerlens.tabular.names import plain

Kind = Literal["logits", "log-probabilities", "probabilities"]

VALUE_WORDS = r"log[_ ]?prob(?:a|s|as)?|logits?|probabilit(?:y|ies)|probas?|probs?|scores?|outputs?|confidence|conf"
LABEL_WORDS = r"labels?|targets?|true|y_?true|y|one_?hot"
RANK_WORDS = r"index|indices|idx|class|pred|prediction|top"
WORDS = f"{VALUE_WORDS}|{LABEL_WORDS}|{RANK_WORDS}"
FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"(?P<word>{WORDS}|[pz]|)_?(?P<name>\d+)",
        rf"(?P<word>{WORDS}|[pz]) ?[(\[](?P<name>.+)[)\]]",
        rf"(?P<word>(?>{WORDS}|[pz]))(?:[_ .:-]|(?=(?-i:[A-Z][a-z])))(?P<name>.+)",
        rf"(?P<name>.+?)[_ .-](?P<word>{VALUE_WORDS})",
    )
]
# Summaries that are saved beside a family of columns, as in logit_max.
STATISTICS = ("max", "min", "mean", "sum", "std", "margin", "gap", "top", "top1", "pred", "entropy")


class ClassColumn(NamedTuple):
    """`word` is in its plain form."""

    word: str
    name: str


def split_name(column: str) -> ClassColumn | None:
    """prob and cat, from prob_cat, prob(cat) or cat_prob."""
    match = next((found for form in FORMS if (found := form.fullmatch(column))), None)
    return ClassColumn(plain(match["word"]), match["name"]) if match else None


def class_of(column: str) -> str:
    parts = split_name(column)
    return parts.name if parts else column


def families(columns: Iterable[str]) -> dict[str, list[str]]:
    """The columns that share a word, where there are several, by that word."""
    found: dict[str, list[str]] = {}
    for column in columns:
        if (parts := split_name(column)) and parts.name.lower() not in STATISTICS:
            found.setdefault(parts.word, []).append(column)
    return {word: family for word, family in found.items() if len(family) > 1}


def is_label_word(word: str) -> bool:
    return re.fullmatch(LABEL_WORDS, word) is not None


def is_value_word(word: str) -> bool:
    return re.fullmatch(f"{VALUE_WORDS}|[pz]|", word) is not None


def kind_named(names: Sequence[str]) -> Kind | None:
    """What the names of keys or columns say that they hold."""
    parts = split_name(names[0])
    word = parts.word if parts and is_value_word(parts.word) else plain(names[0])
    if "logit" in word or word == "z":
        return "logits"
    if "logprob" in word:
        return "log-probabilities"
    return "probabilities" if "prob" in word or word in ("p", "conf", "confidence") else None
