"""Changing the index's columns and rows. No pack is touched."""
