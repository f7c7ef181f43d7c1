"""The ops. Importing one registers it under `torch.ops.tuned`."""
