"""The second step of ingest: one reader per layout, which says what makes a sample and decodes nothing.

`rows` has the layouts that list their samples, and `folders` those in which files are paired by their names. A new
layout is a module that `folders/registry.py` lists.
"""
