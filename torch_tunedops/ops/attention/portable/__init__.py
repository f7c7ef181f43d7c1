"""The forward kernel for every GPU with matrix units, in plain Triton."""
