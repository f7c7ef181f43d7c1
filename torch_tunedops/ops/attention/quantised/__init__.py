"""Attention with 8-bit products, which only `attention_precision` turns on."""
