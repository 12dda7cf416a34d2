"""Looking after a lake: its versions and tags, compact, vacuum, verify and reindex."""
