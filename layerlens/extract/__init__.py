"""From a model and data to a trace."""

from layerlens.extract.listing import list_layers
from layerlens.extract.pipeline import extract

__all__ = ["extract", "list_layers"]
