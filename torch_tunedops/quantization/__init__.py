"""`tt.quantize`, which puts the linears of a model on `scaled_linear`."""
