"""The first step of ingest: listing files, in folders and archives, and the `Item` that a layout makes of them."""
