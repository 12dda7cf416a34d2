"""One file per command, which defines a function of the same name."""
