"""Embedding models, and searches among the vectors that a lake holds."""
