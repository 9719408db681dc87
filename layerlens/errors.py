"""The two errors that layerlens raises on purpose, and help with their messages."""

from collections.abc import Collection, Iterable


class LayerlensError(ValueError):
    """A mistake that the user can put right. The message gives the cause and the remedy."""


class NotApplicable(LayerlensError):
    """This trace cannot support the analysis. The others can still run."""


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise LayerlensError(f"Unknown {what} {value!r}. Choose from: {', '.join(choices)}.")


def first_line(error: BaseException) -> str:
    """For a message: the kind of another library's error, and the start of what it says."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


def some(names: Iterable[str]) -> str:
    """For a message: all the names, or the first few and the last."""
    names = list(names)
    return ", ".join(names if len(names) <= 12 else [*names[:8], "...", names[-1]]) or "nothing"
