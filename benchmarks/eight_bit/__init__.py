"""A denoising step at full depth with 8-bit linears, beside torchao and bf16."""
