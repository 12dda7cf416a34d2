"""Going on with a run whose dataset has changed."""
