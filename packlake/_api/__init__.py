"""The public handle to a lake, which may call on every room above it."""
