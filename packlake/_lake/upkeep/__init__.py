"""Looking after packs and index files: compact, vacuum and verify."""
