"""`flash_attn.layers.rotary`'s function, which transformers 4 and many models import if they find flash-attn."""

from __future__ import annotations

import torch

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]

Tensor = torch.Tensor


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turn the first channels of `x`, which is (batch, length, heads, dim) or, with `cu_seqlens`, (tokens, heads, dim).

    `cos` and `sin` are (positions, pairs). `seqlen_offsets` is the first position of all sequences, or of each.
    """
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        positions = positions + (seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    else:
        sequence = torch.searchsorted(cu_seqlens[1:-1], positions, right=True)
        positions = positions + (seqlen_offsets - cu_seqlens[:-1])[sequence]
    pairs, precision = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions].unsqueeze(-2).to(precision) for table in (cos, sin))
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    out = x if inplace else x.clone()
    out[..., : 2 * pairs] = turned
    return out


apply_rotary_emb_func = apply_rotary_emb
