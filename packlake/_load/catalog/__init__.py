"""Catalogs: what each part of a dataset can put into an epoch, listed once on a machine from metadata."""
