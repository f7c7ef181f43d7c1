"""Attention that visits only some blocks of keys: the lists of those blocks, and `block_sparse_attn`."""
