"""From a selection to batches: Dataset, Loader, collation and the device stage."""
