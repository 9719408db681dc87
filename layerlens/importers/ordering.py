"""The order of layers, files and columns that are numbered. Text order would put layer10 before layer2."""

import re
from collections.abc import Sequence

# The hyphen in layer-1 is no minus sign, but those in -1 and layer_-1 are.
NUMBER = re.compile(r"(?:(?<![^\W_])-)?\d+")
DECIMAL = re.compile(r"\d+(\.\d+)?")


def pattern_of(name: str) -> str:
    return NUMBER.sub("#", name)


def numbered_order(names: Sequence[str]) -> list[str] | None:
    """Names that differ only in their numbers, in numeric order. None if they are not such, or have two orders."""
    numbers = {name: [int(number) for number in NUMBER.findall(name)] for name in names}
    in_order = sorted(names, key=numbers.__getitem__)
    if all(DECIMAL.fullmatch(name) for name in names):
        # 1.10 follows 1.9 if it is a stage and a block, but 0.25 comes before 0.5.
        by_value = sorted(names, key=float)
        return by_value if by_value == in_order or float(by_value[-1]) <= 1 else None
    if len(set(map(pattern_of, names))) > 1 or not numbers[names[0]]:
        return None
    # Beside 0 and 1, layer -1 could be the first or the last.
    if any(min(place) < 0 <= max(place) for place in zip(*numbers.values(), strict=True)):
        return None
    return in_order


def is_in_text_order(names: Sequence[str]) -> bool:
    """Whether the names were sorted as text, and that put some out of numeric order."""
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(pattern_of(name), []).append(name)
    is_broken = any(numbered_order(family) not in (None, family) for family in families.values())
    starts_at_the_end = re.search("final|last|classifier", names[0], re.IGNORECASE) is not None
    return list(names) == sorted(names) and (is_broken or (starts_at_the_end and len(names) > 1))
