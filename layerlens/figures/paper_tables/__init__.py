"""The tables that `layerlens figures` prints. A new one is one `@paper_table` function, captioned by its docstring."""

from layerlens.figures.paper_tables import anytime, calibration, decisions, divided, exits, samples  # noqa: F401
from layerlens.figures.paper_tables.register import PRINTED

__all__ = ["PRINTED"]
