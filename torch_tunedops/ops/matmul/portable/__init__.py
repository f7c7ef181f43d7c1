"""The tiled kernel in plain Triton, for every GPU."""
