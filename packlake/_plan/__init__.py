"""Buckets, crops, captions, clips, mixing and order: pure functions of metadata, with no I/O and no torch."""
