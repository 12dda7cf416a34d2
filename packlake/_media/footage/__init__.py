"""What happens over the length of a video: cuts and still stretches, found in tiny pictures of all its frames."""
