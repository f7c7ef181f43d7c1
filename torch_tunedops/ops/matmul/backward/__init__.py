"""The gradient of a linear's epilogue, in one pass. It is elementwise, so it is built as a vector op."""
