"""Probing a video once, at ingest, and building its frame index."""
