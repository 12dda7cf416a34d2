"""Commands that add columns, copies and caches."""
