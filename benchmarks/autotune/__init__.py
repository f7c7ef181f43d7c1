"""`max_autotune` beside `triton.autotune`, over the same space."""
