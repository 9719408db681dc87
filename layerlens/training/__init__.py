"""Fitting probes, heads and early-exit networks."""

from layerlens.training.joint import train

__all__ = ["train"]
