"""Which of SDPA's calls with gradients run on our kernels. The others stay with PyTorch's autograd."""

from __future__ import annotations

import math

import torch

from torch_tunedops._settings import current
from torch_tunedops.arch import detect
from torch_tunedops.ops import transforms
from torch_tunedops.ops.attention import native
from torch_tunedops.ops.attention.problem import DTYPES
from torch_tunedops.ops.checks import known

LEAST_FLOPS = 5e10
"""Of an eager forward pass. Two ops and an autograd function cost the host more than a smaller call can gain."""

_WIDEST = 128


def takes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool, traced: bool) -> bool:
    """For a call with no mask and no dropout. If it is `traced`, neither its lengths nor the settings count."""
    if query.dtype not in DTYPES or not query.dim() == key.dim() == value.dim() == 4 or transforms.active():
        return False
    (batch, heads, rows, dim), (_, key_heads, keys, _) = query.shape, key.shape
    pairs = [(batch, key.shape[0]), (dim, key.shape[3]), *zip(key.shape, value.shape, strict=True)]
    if not all(known(a == b) for a, b in pairs) or not (enable_gqa or known(heads == key_heads)):
        return False
    sizes = (batch, heads, rows, dim, keys, key_heads)
    if not (all(known(size > 0) for size in sizes) and known(dim <= _WIDEST) and known(dim % 8 == 0)):
        return False
    setting = "never" if traced else current().native
    if setting == "always" or (setting == "race" and 4 * math.prod(sizes[:5]) < LEAST_FLOPS):
        return False
    # Elsewhere PyTorch's kernels would win both passes, or are not known to share our log-sum-exp.
    arch = detect(query.device)
    fused = {"cudnn", "flash"} <= set(native.enabled_backends())
    return (arch.has_wgmma or arch.is_interpreter) and fused and not torch.compiler.is_exporting()
