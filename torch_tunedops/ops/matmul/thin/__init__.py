"""The kernel for a few rows, which streams the weight past the tensor cores."""
