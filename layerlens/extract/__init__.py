"""From a model and data to a trace."""

from layerlens.extract.arguments import extract
from layerlens.extract.listing import list_layers

__all__ = ["extract", "list_layers"]
