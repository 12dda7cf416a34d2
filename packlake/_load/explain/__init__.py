"""Saying what an epoch does with every selected row. Nothing here reads media or imports torch."""
