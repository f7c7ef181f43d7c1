"""What an op is made of: an `Op` that PyTorch calls, a `Tunable` for each call, and its `Implementation`s."""
