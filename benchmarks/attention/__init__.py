"""Forward attention beside PyTorch's SDPA: speed, error, host cost, memory and search time."""
