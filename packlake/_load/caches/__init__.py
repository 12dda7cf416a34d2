"""Training from caches: the keys of their entries, and checking that a dataset finds every entry that it needs."""
