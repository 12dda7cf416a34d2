"""Getting data into a lake, in four steps. Each is a folder that imports only those before it.

`find` lists files, `layouts` says which of them make a sample, `check` reads and probes those, and `commit` packs them
and writes their rows. `link` helps the layouts to point into others' Parquet files. `run.py` drives the steps.

An *item* is a sample that has been found and not yet read. Its *input* is all that its files and fields hold, and its
*stamp* is a digest of their names, sizes and times.
"""
