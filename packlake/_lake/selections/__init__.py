"""Selections: the rows that some SQL gives at one version, kept in the cache folder, and mixes of them."""
