"""The third step of ingest: reading each item, and checking its media and fields."""
