"""The Delta table of samples: reading one version, its log and history, and committing changes."""
