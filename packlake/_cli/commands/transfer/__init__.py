"""Commands that bring data into a lake and out of it."""
