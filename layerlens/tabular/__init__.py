"""Tables that users bring: one reader, and one list of column names, for `import` and `extract`."""
