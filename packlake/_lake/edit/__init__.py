"""Changing the index's columns and rows. Stored media is never rewritten."""
