"""Running users' SQL on one version of the index, with DuckDB."""
