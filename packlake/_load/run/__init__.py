"""Running the stages ahead of the training loop, on threads and in processes."""
