"""`max_autotune`: the shared search and cache, for users' own Triton kernels."""

from torch_tunedops.autotune.decorator import max_autotune

__all__ = ["max_autotune"]
