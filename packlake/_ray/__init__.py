"""The Ray side of `_spread`. Only `_spread` imports it, and only for a cluster."""
