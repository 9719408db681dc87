"""The figures that `layerlens figures` writes: plots laid out on a page. A new one is one `@sheet` function.

There is a module for each question of the report, and one for the papers' figures.
"""

from layerlens.figures.sheets import calibration, decisions, divided, exits, papers, samples  # noqa: F401
from layerlens.figures.sheets.layout import SHEETS

__all__ = ["SHEETS"]
