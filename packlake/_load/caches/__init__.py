"""Cached tensors: their keys, and finding the entries that a dataset needs."""
