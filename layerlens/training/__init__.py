"""MSDNet, the early-exit ViT, and their training."""

from layerlens.training.command import train

__all__ = ["train"]
