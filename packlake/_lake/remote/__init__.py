"""Object storage: its options, retries, reading ahead and the disk cache."""
