"""SageAttention's functions. Each allows 8 bits for its own call, and the search decides whether they are used."""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops.library.autocast import autocast_to
from torch_tunedops.ops.attention import rounding
from torch_tunedops.ops.attention.arguments import draw_seed
from torch_tunedops.ops.attention.flash_attn_api import Result, dense_call, outward, packed_call, refuse
from torch_tunedops.ops.attention.op import flash_attn
from torch_tunedops.ops.attention.with_lse import forward

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

Tensor = torch.Tensor

_HOW_TO_ROUND = ("pv_accum_dtype", "qk_quant_gran", "quantization_backend", "smooth_k", "smooth_v")
"""These choose among SageAttention's ways to approximate one result. Ours always smooths keys and sums in float32."""


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Result:
    """Attention over (batch, heads, length, dim) for "HND", or (batch, length, heads, dim) for "NHD"."""
    return _dense("fp8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, **options)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False, **options: Any
) -> Result:
    return _dense("fp8", q, k, v, tensor_layout, is_causal, **options)


sageattn_qk_int8_pv_fp8_cuda_sm90 = sageattn_qk_int8_pv_fp8_cuda


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False, **options: Any
) -> Result:
    return _dense("int8", q, k, v, tensor_layout, is_causal, **options)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    **options: Any,
) -> Result:
    return _dense("int8", q, k, v, tensor_layout, is_causal, **options)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    attn_mask: None = None,
    **options: Any,
) -> Tensor:
    """`sageattn` for sequences that are packed into (tokens, heads, dim)."""
    refuse(attn_mask=attn_mask)
    _check_names(options)
    call = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, sm_scale, is_causal)
    call = call._replace(bottom_right=False)
    return outward(call, rounding.attend(call, "fp8") if rounding.takes(call) else forward(*call)[0]).contiguous()


def _dense(
    precision: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str,
    is_causal: bool,
    /,
    sm_scale: float | None = None,
    return_lse: bool = False,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = True,
    **options: Any,
) -> Result:
    """Programs put `sageattn` in SDPA's place, so it takes SDPA's keywords too. Heads may always be grouped."""
    _check_names(options)
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f"tensor_layout must be 'HND' or 'NHD', but is {tensor_layout!r}")
    if scale is not None and sm_scale is not None:
        raise TypeError("pass sm_scale or scale, but not both")
    if tensor_layout == "HND":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    call = dense_call(q, k, v, dropout_p, sm_scale if scale is None else scale, is_causal)
    call = call._replace(attn_mask=autocast_to(call.query.dtype, attn_mask), bottom_right=False)
    if return_lse:
        out, lse = forward(*call._replace(seed=draw_seed(dropout_p, q)))
    elif rounding.takes(call):
        out = rounding.attend(call, precision)
    else:
        grouped = bool(q.shape[2] != k.shape[2])
        out = flash_attn(*call[:4], dropout_p, bool(is_causal), scale=call.scale, enable_gqa=grouped)
    out = out if tensor_layout == "HND" else outward(call, out).contiguous()
    return (out, lse) if return_lse else out


def _check_names(options: dict[str, Any]) -> None:
    for name in options:
        if name not in _HOW_TO_ROUND:
            raise TypeError(f"torch_tunedops does not know SageAttention's argument {name}")
