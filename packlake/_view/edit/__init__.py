"""The server's part of `packlake view --edit`. The page's part is in `page/edit/`."""
