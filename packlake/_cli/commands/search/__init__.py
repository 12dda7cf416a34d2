"""The commands that make vectors, and search among them."""
