"""The stages that make a batch from its plan: read, decode, collate and finish."""
