"""Commands for a lake's versions."""
