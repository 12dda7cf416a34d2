"""Running tasks here or on a Ray cluster. Other rooms use `spread.py`, which imports Ray only for a cluster."""
