"""The fused ops whose speed is that of memory. Importing `ops` registers them."""
