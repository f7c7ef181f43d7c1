"""Attention with the contract of `torch.nn.functional.scaled_dot_product_attention`."""
