"""`add`, `gated_residual` and `gated_activation`."""
