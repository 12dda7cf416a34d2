"""The stored lake: packs, the Delta index, blob reads and SQL. The only room that knows Delta and DuckDB."""
