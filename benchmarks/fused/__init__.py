"""The linear and the vector ops beside cuBLAS, eager PyTorch and torch.compile: speed, error and memory."""
