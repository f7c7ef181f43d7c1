"""Which of SDPA's calls with gradients run on our kernels. The others stay with PyTorch's autograd."""

from __future__ import annotations

import torch
from torch._subclasses.fake_tensor import is_fake

from torch_tunedops._settings import current
from torch_tunedops.arch import detect
from torch_tunedops.ops import transforms
from torch_tunedops.ops.attention import native
from torch_tunedops.ops.attention.problem import DTYPES
from torch_tunedops.ops.checks import known

LEAST_FLOPS = 5e10
"""Of the forward pass. Two ops and an autograd function cost the host more than a smaller call can gain."""

_WIDEST = 128


def takes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> bool:
    """For a call with no mask and no dropout. While a compiler traces it, no setting and no symbolic size counts."""
    traced = is_fake(query)
    if (
        query.dtype not in DTYPES
        or transforms.active()
        or not all(_is_ordinary(x, traced) for x in (query, key, value))
    ):
        return False
    (batch, heads, rows, dim), (_, key_heads, keys, _) = query.shape, key.shape
    pairs = [(batch, key.shape[0]), (dim, key.shape[3]), *zip(key.shape, value.shape, strict=True)]
    if not all(known(a == b) for a, b in pairs) or not (enable_gqa or known(heads == key_heads)):
        return False
    if not (known(dim <= _WIDEST) and known(dim % 8 == 0)):
        return False
    setting, flops = "race" if traced else current().native, 4 * batch * heads * rows * keys * dim
    if setting == "always" or (setting == "race" and isinstance(flops, int) and flops < LEAST_FLOPS):
        return False
    # Elsewhere PyTorch's kernels would win both passes, or are not known to share our log-sum-exp.
    arch = detect(query.device)
    fused = {"cudnn", "flash"} <= set(native.enabled_backends())
    return (arch.has_wgmma or arch.is_interpreter) and fused and not torch.compiler.is_exporting()


def _is_ordinary(x: torch.Tensor, traced: bool) -> bool:
    """Four dims, none of them empty or broadcast, and contiguous rows."""
    if x.is_nested or x.dim() != 4 or not (traced or type(x) in (torch.Tensor, torch.nn.Parameter)):
        return False
    return known(x.stride(3) == 1) and all(known(n > 0) for n in (*x.shape, *x.stride()))
