"""Writing a selection out again: one writer per layout."""
