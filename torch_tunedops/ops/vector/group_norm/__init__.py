"""`group_norm`, with an optional activation after it."""
