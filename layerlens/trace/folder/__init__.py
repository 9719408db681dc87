"""The run folder on disk: plain Parquet, a JSON manifest, atomic writes."""
