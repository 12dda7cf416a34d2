"""What packlake reads of video containers by itself, because FFmpeg does not report it."""
