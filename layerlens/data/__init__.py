"""Data sets, their splits, preprocessing and corruptions."""
