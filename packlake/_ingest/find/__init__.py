"""Telling what each source is, and the files and items that its reader finds."""
