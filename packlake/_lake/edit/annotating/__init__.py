"""The three things that `annotate` does: setting columns from a table, setting them from SQL, and dropping them."""
