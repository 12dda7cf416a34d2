"""Recipes: a dataset described by a TOML file."""
