"""One writer per layout of an export, and the file names and the dataset card that they share."""
