"""Getting data in: one reader per layout, then probe, pack and commit."""
