"""`torch.compile(backend="tuned")`: rewrite Dynamo's graph to our ops, then hand it to Inductor."""

from torch_tunedops.compiler.driver import rewrite

__all__ = ["rewrite"]
