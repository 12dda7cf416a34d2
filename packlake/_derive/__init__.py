"""Data computed from a lake and stored in it."""
