"""Reading each item, and checking its media and fields."""
