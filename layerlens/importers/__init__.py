"""Other people's files, as traces."""

from layerlens.importers.npz import read_npz

__all__ = ["read_npz"]
