"""One decoder for each kind of blob, and for each place where it can be decoded."""
