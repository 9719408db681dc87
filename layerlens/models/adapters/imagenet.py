"""The names of ImageNet's classes."""

from collections import Counter

from timm.data import ImageNetInfo


def imagenet_namings(subset: str) -> list[list[str]]:
    """Short names, all synonyms, definitions and WordNet ids."""
    info = ImageNetInfo(subset)
    described = [info.index_to_description(label) for label in range(info.num_classes())]
    defined = [info.index_to_description(label, detailed=True) for label in range(info.num_classes())]
    short = [text.split(",")[0] for text in described]
    return [told_apart(short), told_apart(described), defined, info.label_names()]


def told_apart(names: list[str]) -> list[str]:
    """ImageNet has a bird and a machine called crane. As on the hub, the second is crane2."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}{seen[name]}")
    return distinct
