"""The formula, which shares no code with any kernel."""

from __future__ import annotations

import torch


def allowance(dtype: torch.dtype) -> float:
    """Return the relative error past which a kernel is wrong. In float32 it is well below that of TF32's products."""
    return max(torch.finfo(dtype).eps, 2**-15)


def weights(query: torch.Tensor, key: torch.Tensor, bias: torch.Tensor, scale: float) -> torch.Tensor:
    """Return the softmax's numerators in float64, with 1 as each row's largest. A row of -inf gives zeros."""
    scores = query.double() @ key.double().mT * scale + bias
    return (scores - scores.amax(-1, keepdim=True).nan_to_num(neginf=0.0)).exp()


def average(weights: torch.Tensor, value: torch.Tensor, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """Apply `weights`. With a 16-bit `dtype`, round them and the result as every fused kernel must."""
    total = weights.sum(-1, keepdim=True).clamp(min=1.0)
    return (weights.to(dtype).double() @ value.double() / total).to(dtype).double()
