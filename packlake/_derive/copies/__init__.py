"""Making the smaller copies that `shrink` stores."""
