"""Other people's files, as traces."""

from layerlens.importers.reading import read_trace

__all__ = ["read_trace"]
