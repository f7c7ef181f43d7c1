"""Give PyTorch's ops the range of our kernels, which keep every step but the last in float32.

Only float16 needs a cast, since bfloat16 has float32's range. Nor does a single op, which computes in float32 inside.
"""

from __future__ import annotations

import torch


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype == torch.float16 else x


def narrows(x: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Say whether an op on `x` would first round one of `others` to float16, as it does to a tensor without dims."""
    return x.dtype == torch.float16 and any(y is not None and not y.dim() and y.dtype != x.dtype for y in others)
