"""The view `samples`: the index files, with the values that are computed whenever they are read."""
