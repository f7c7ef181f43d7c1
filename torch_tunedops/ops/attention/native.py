"""PyTorch's own attention, with the few faults of its fused kernels steered around."""

from __future__ import annotations

import torch

BACKENDS = ("cudnn", "flash", "mem_efficient", "math")

pytorch_sdpa = torch._C._nn.scaled_dot_product_attention
"""The builtin itself, whatever has been patched over its name in `torch.nn.functional`."""


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    """Differentiable, and laid out as PyTorch chooses."""
    if scale is not None and scale <= 0:  # Fused kernels scale their -inf too, and cuDNN its maximum.
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    if attn_mask is not None and attn_mask.dim() < 2:
        attn_mask = attn_mask.reshape(1, attn_mask.numel())
    if attn_mask is not None and attn_mask.dtype == torch.bool and attn_mask.is_cuda:
        # For cuDNN, PyTorch would turn False into -65504, and a row with no key would not come out as zeros.
        attn_mask = query.new_zeros(()).where(attn_mask, -torch.inf)
    if attn_mask is not None and attn_mask.requires_grad and query.is_cuda and not query.requires_grad:
        # The fused forward looks only at the query, key and value to decide whether to keep what backward reads.
        query = query + attn_mask[..., :0].sum()
    if attn_mask is not None and attn_mask.requires_grad and is_causal:
        # The fused backward skips the blocks above the diagonal, and leaves that part of the mask's gradient unwritten.
        attn_mask, is_causal = _with_causality(attn_mask, query, key), False
    if dropout_p == 1:  # Fused kernels divide by the share that is kept.
        return attention(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa) * 0
    try:
        return pytorch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    except RuntimeError as error:
        if attn_mask is None or not is_causal or "is_causal" not in str(error):
            raise
    # Some of PyTorch's kernels apply both, as ours do, and some refuse.
    both = _with_causality(attn_mask, query, key)
    return pytorch_sdpa(query, key, value, both, dropout_p, scale=scale, enable_gqa=enable_gqa)


def _with_causality(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    past = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    return mask & past if mask.dtype == torch.bool else mask.where(past, -torch.inf)


def zeros(shape: tuple[int, ...], query: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
    """The result of an empty call, with zero gradients. PyTorch's CPU kernel ends the process if there are no heads."""
    out = query.new_zeros(shape)
    for tensor in (query, *others):
        if tensor is not None:
            out = out + tensor.unsqueeze(-1)[..., :0].sum()
    return out


def infer(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    """`attention` with our kernels' arguments."""
    if is_causal or attn_mask is not None or (scale is not None and scale <= 0):
        return attention(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa)
    return pytorch_sdpa(query, key, value, scale=scale, enable_gqa=enable_gqa)


def enabled_backends() -> tuple[str, ...]:
    """Name the kernels that `torch.nn.attention.sdpa_kernel` and its like have left PyTorch."""
    return tuple(name for name in BACKENDS if getattr(torch.backends.cuda, f"{name}_sdp_enabled")())
