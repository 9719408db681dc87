"""Stated limits, far above real use, so that a mistaken input is refused before it fills the memory."""

from layerlens.errors import LayerlensError

LIMITS = {"layers": 1024, "classes": 1_000_000, "pixels in an image": 80_000_000}


def require_within_limit(what: str, count: int) -> None:
    if count > LIMITS[what]:
        raise LayerlensError(f"Found {count:,} {what}, but layerlens takes at most {LIMITS[what]:,}.")
