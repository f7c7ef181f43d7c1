"""flash-attn 2's public functions. Those here take tensors that are stacked along the dim before the heads."""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops.ops.attention.flash_attn_api import Result, flash_attn_func, flash_attn_varlen_func

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]

Tensor = torch.Tensor


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """`flash_attn_func` for `qkv` of shape (batch, length, 3, heads, dim)."""
    q, k, v = unstack("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """`flash_attn_func` for `kv` of shape (batch, length, 2, heads, dim)."""
    k, v = unstack("kv", kv, 5)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Result:
    """`flash_attn_varlen_func` for `qkv` of shape (tokens, 3, heads, dim)."""
    q, k, v = unstack("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """`flash_attn_varlen_func` for `kv` of shape (tokens, 2, heads, dim)."""
    k, v = unstack("kv", kv, 4)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def unstack(name: str, x: Tensor, dims: int) -> tuple[Tensor, ...]:
    """Return one view for each letter of `name`."""
    if x.dim() != dims or x.shape[-3] != len(name):
        tokens = "batch, length" if dims == 5 else "tokens"
        raise RuntimeError(f"{name} must be ({tokens}, {len(name)}, heads, dim), but has shape {tuple(x.shape)}")
    return x.unbind(-3)
