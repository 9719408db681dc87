"""Numbers as text, with no more digits than their sample supports."""

from typing import Any

from layerlens.report.wording import percent

# Formats whose digits follow the sample size: a share in points, a small gap between two shares of the same samples,
# such a gap with its sign, and a score near 1.
SHARE, GAP, CHANGE, SCORE = "%", "gap%", "+%", "score"
# A gap varies far less than the shares do, so it earns a decimal sooner.
SAMPLES_FOR_A_GAP = 100


def decimals(samples: float | None) -> int:
    """Of a percentage. The last digit is never finer than one sample, nor than a tenth of the standard error at 50%.

    >>> decimals(200), decimals(5_000), decimals(1_000_000)
    (0, 1, 2)
    """
    if samples is not None and samples < 1_000:
        return 0
    return 2 if samples is not None and samples >= 250_000 else 1


def number(value: Any, spec: str, samples: float | None = None) -> str:
    """`spec` is one of the formats above, or Python's. A share is in points, without its % sign."""
    places = decimals(samples)
    if spec == SCORE:
        return f"{value:z.{places + 2}f}"
    if spec in (GAP, CHANGE):
        places = max(places, int(samples is None or samples >= SAMPLES_FOR_A_GAP))
        return format(100 * value, f"{'+' if spec == CHANGE else ''}z.{places}f")
    if spec == SHARE:
        return f"{100 * value:z.{places}f}"
    return str(value) if spec == "s" else format(value, spec).rstrip("%.")


def beside_target(share: float, target: float, samples: float | None = None) -> str:
    """A share in points, with the further digits that it takes to show that it misses the target.

    >>> beside_target(0.5998, 0.6), beside_target(0.6002, 0.6)
    ('59.98', '60.0')
    """
    text = number(share, SHARE, samples)
    hides_a_miss = share < target and float(text) >= round(100 * target, 9)
    return percent(share, target).removesuffix("%") if hides_a_miss else text
