"""Commands that change captions and columns, and choose samples."""
