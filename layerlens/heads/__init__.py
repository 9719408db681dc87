"""Heads, which turn the features at a tap into logits: their modules, their fitting and their files."""
