"""Finishing batches on a device: what the CPU hands over, the kernels that resize it, and the stage that runs them."""
