"""Commands that prepare a training run: they check a dataset, and keep its caches."""
