"""The forward and backward kernels for every GPU with matrix units, in plain Triton."""
