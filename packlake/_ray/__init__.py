"""Running tasks on a Ray cluster. Only `_spread` imports this, and only when it is given a cluster."""
