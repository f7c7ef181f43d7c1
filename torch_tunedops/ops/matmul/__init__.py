"""`matmul`, and `linear` with its fused epilogues."""
