"""Object storage and other URLs: options and secrets, streams, reading ahead and the disk cache."""
