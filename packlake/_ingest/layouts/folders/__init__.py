"""Layouts in which a sample is a few files with one stem: folders, and archives, which are read like them."""
