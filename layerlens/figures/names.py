"""Users' names for classes, layers and models, made short enough for an axis and drawn in a font that has them."""

import re
import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

MAX_NAME = 22
OUR_FONT = "DejaVu Sans"


def short(name: str, most: int = MAX_NAME) -> str:
    """A long name, cut down. It keeps its start, and its end too unless it is a phrase.

    >>> short("distilbert.transformer.layer.10"), short("great white shark, man-eater")
    ('distilbert…layer.10', 'great white shark, ma…')
    """
    return _drawable(_cut(" ".join(str(name).split()), most))


def _cut(name: str, most: int) -> str:
    if len(name) <= most:
        return name
    if " " in name and not re.search(r"[./#]", name):
        return f"{name[: most - 1]}…"
    first, *rest = name.split(".")
    for dropped in range(1, len(rest)):
        if len(path := f"{first}…{'.'.join(rest[dropped:])}") <= most:
            return path
    end = (most - 1) // 3
    return f"{name[: most - 1 - end]}…{name[-end:]}"


def short_names(names: Iterable[str], most: int = MAX_NAME) -> list[str]:
    """Each name shortened, but no further than keeps different names apart."""
    names = [str(name) for name in names]
    for length in range(most, 2 * most):
        if len(set(shortened := [short(name, length) for name in names])) == len(set(names)):
            return shortened
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names), 1)}
    return [f"{short(name, most)} ({numbers[name]})" for name in names]


def choose_fonts(drawing: Artist) -> bool:
    """Give each text installed fonts for the characters that ours lacks, such as Chinese, Japanese and Korean.

    Returns whether any text needed one.
    """
    is_needed = False
    for text in drawing.findobj(Text):
        if text.get_text().isascii():
            continue
        families = {char: _family_with(char) for char in text.get_text().replace("\n", "")}
        fallbacks = [family for family in families.values() if family and family != OUR_FONT]
        if fallbacks:
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *fallbacks])))
            is_needed = True
    return is_needed


def _drawable(name: str) -> str:
    """`name`, with a character that no installed font has spelt as its code point."""
    if name.isascii() or all(map(_family_with, name)):
        return name
    _warn_once()
    return "".join(char if _family_with(char) else f"[U+{ord(char):X}]" for char in name)


@cache
def _warn_once() -> None:
    warnings.warn(
        "No installed font has some characters of your names, so figures spell them as codes, such as U+732B. "
        "Install a font for their script, such as Noto Sans CJK.",
        stacklevel=1,
    )


@cache
def _family_with(char: str) -> str | None:
    if font_manager.get_font(font_manager.findfont(OUR_FONT)).get_char_index(ord(char)):
        return OUR_FONT
    for path in _installed_fonts():
        if (family := _family_if_it_has(path, char)) is not None:
            return family
    return None


@cache
def _installed_fonts() -> list[str]:
    """Asked of the system, since matplotlib's cached list lacks what was installed after it was made."""

    def preference(path: str) -> tuple[bool, bool, str]:
        name = Path(path).name.lower()
        return "sans" not in name, "regular" not in name, path

    return sorted(font_manager.findSystemFonts(), key=preference)


def _family_if_it_has(path: str, char: str) -> str | None:
    try:
        font = FT2Font(path)
        if not (font.scalable and font.get_char_index(ord(char))) or "Last" in font.family_name:
            return None
        if all(known.fname != path for known in font_manager.fontManager.ttflist):
            font_manager.fontManager.addfont(path)
    except (OSError, RuntimeError):
        return None
    return font.family_name
