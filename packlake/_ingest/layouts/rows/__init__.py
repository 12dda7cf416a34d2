"""Layouts in which a row describes each sample: manifests, tables that hold media, and rows from Python."""
