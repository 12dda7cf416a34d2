"""Commands that show what a lake holds."""
