"""The machinery of `derive`, which runs a user's function over a dataset and stores what it returns."""
