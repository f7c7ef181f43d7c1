"""Stand-ins for the flash-attn and SageAttention packages: their functions, and what makes `import` find them."""
