"""Describe kernel launches ahead of their tensors, compile them for any GPU, and run them."""
