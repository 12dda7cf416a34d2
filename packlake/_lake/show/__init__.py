"""Summaries and thumbnails of a lake, for people to look at."""
