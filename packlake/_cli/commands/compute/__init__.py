"""Commands that compute columns, shots and copies without a model."""
