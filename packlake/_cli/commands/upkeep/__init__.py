"""Commands that keep a lake small and sound."""
