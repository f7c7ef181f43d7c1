"""What 8-bit linears cost in accuracy on trained weights, beside torchao's."""
