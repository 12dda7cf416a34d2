"""Commands for versions, deleting and maintenance."""
