"""The viewer's SQL: what the page asks for as one statement, run within limits."""
