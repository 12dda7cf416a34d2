"""Writing a selection out again. `export.py` leads, `samples.py` reads, and `writers/` has one writer per layout."""
