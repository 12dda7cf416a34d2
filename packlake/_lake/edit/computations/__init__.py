"""The columns that a computation, such as `measure` or `derive`, owns and fills."""
