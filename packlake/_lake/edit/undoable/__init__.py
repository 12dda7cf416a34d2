"""Edits that can be undone one by one: what the viewer's `--edit`, `retag` and `undo` write."""
