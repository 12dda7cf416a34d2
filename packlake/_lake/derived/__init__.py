"""Caches of tensors: one Delta table for each under derived/, with its blobs in packs/."""
