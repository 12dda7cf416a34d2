"""Writing new video files from stored ones: a range as a file of its own, and a smaller copy."""
