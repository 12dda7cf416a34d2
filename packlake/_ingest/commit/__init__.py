"""Packing checked samples, and committing their rows."""
