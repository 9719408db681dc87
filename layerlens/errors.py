"""The two errors that layerlens raises on purpose."""

from collections.abc import Collection


class LayerlensError(ValueError):
    """A mistake that the user can put right. The message gives the cause and the remedy."""


class NotApplicable(LayerlensError):
    """This trace cannot support the analysis. The others can still run."""


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise LayerlensError(f"Unknown {what} {value!r}. Choose from: {', '.join(choices)}.")
