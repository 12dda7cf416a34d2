"""The order of an epoch: which samples it holds, and which of them each rank takes at each step."""
