"""One reader per layout. Each finds samples and hands them on as items, without decoding any."""
