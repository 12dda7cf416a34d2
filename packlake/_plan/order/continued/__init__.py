"""The order of a run after a change of its dataset. Checkpoints rely on it: any change needs a new `ORDER_VERSION`."""
