"""A denoising step of whole models: eager, patched, under `torch.compile`, and with `backend="tuned"`."""
