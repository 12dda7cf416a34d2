"""All that is decided from metadata, before a pixel is read."""
