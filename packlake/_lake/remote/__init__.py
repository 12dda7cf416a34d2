"""Object storage and other URLs: options and secrets, retries, streams, reading ahead and the disk cache."""
