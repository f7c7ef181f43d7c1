"""Every private name of PyTorch or Triton that the package uses, and what differs between their releases."""
