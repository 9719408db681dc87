"""How numbers and names are written, the same way in the summary, the verdict and the report."""

from collections.abc import Iterable

import pandas as pd

from layerlens.planning.goals import ACCURACY, AGREEMENT

MOST_DIGITS = 6


def share(row: pd.Series, column: str, target: float | None = None) -> str:
    """A percentage, followed by its interval if the table has one.

    >>> share(pd.Series({"ece": 0.031, "ece_low": 0.02, "ece_high": 0.0449}), "ece")
    '3.1% (2.0 to 4.5)'
    """
    text = percent(row[column], target)
    low, high = row.get(f"{column}_low"), row.get(f"{column}_high")
    return text if pd.isna(low) else f"{text} ({100 * low:.1f} to {100 * high:.1f})"


def percent(value: float, target: float | None = None) -> str:
    """With one decimal, or as many as it takes to show that the value is below its `target`.

    >>> percent(0.5998), percent(0.5998, target=0.6)
    ('60.0%', '59.98%')
    """
    digits = 1
    while target is not None and value < target <= round(value, digits + 2) and digits < MOST_DIGITS:
        digits += 1
    return f"{value:.{digits}%}"


def level(value: float) -> str:
    """A percentage that somebody chose, and so is exact."""
    return f"{100 * value:g}%"


def layer(row: pd.Series) -> str:
    number = int(row["layer"])
    return f"layer {number}" + ("" if row["name"] in (str(number), f"L{number}") else f" ({row['name']})")


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,.0f} {noun if number == 1 else plural or noun + 's'}"


def in_words(items: Iterable[str]) -> str:
    """
    >>> in_words("abc")
    'a, b and c'
    """
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def shares_in(row: pd.Series) -> list[str]:
    """Those of accuracy and agreement that a row has."""
    return [name for name in (ACCURACY, AGREEMENT) if pd.notna(row.get(name))]
