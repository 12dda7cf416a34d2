"""Finding where the values of others' Parquet files lie, so that a lake can read them in place."""
