"""What `packlake view --recipe` shows. Only these modules of the viewer need torch."""
