"""The public `Lake`, whose methods may call on every room above it."""
