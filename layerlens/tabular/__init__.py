"""Users' tables: the one reader and the one list of column names that `import` and `extract` share."""
