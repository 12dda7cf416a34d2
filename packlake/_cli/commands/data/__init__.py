"""Commands that bring data in and out, and look at it."""
