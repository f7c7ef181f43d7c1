"""`torch.ops.tuned.flash_attn`."""

from __future__ import annotations

import torch
from torch.autograd import forward_ad

from torch_tunedops._trace import record
from torch_tunedops.ops import registry
from torch_tunedops.ops.attention import native, shapes
from torch_tunedops.ops.attention.task import describe
from torch_tunedops.tuning.dispatch import Dispatcher

NAME = "flash_attn"
dispatcher = Dispatcher(NAME, describe, native.attention_in_our_layout)

_HALVES = (torch.float16, torch.bfloat16)


def _allocate(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    shape = shapes.output_shape(query, key, value, attn_mask, enable_gqa)
    return query.new_empty_strided(shape, shapes.output_strides(query, shape))


def _infer(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    if not (query.numel() and key.numel() and value.numel()):
        out = _allocate(query, key, value, attn_mask, is_causal, scale, enable_gqa)
        if not (out.numel() and key.shape[-2]):
            record(NAME, "native", (), "fallback", "there is nothing to compute")
            return out.zero_()
    signature = (
        (query.shape, query.stride(), query.dtype, query.device),
        (key.shape, key.stride(), key.dtype, key.device),
        (value.shape, value.stride(), value.dtype, value.device),
        (query.data_ptr() | key.data_ptr() | value.data_ptr()) & 15,
        None
        if attn_mask is None
        else (attn_mask.shape, attn_mask.stride(), attn_mask.dtype, attn_mask.device, attn_mask.data_ptr() & 15),
        (is_causal, scale, enable_gqa),
    )
    return dispatcher(signature, query, key, value, attn_mask, is_causal, scale, enable_gqa)


_opaque_infer = registry.define_opaque(
    "_flash_attn_infer(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale,"
    " bool enable_gqa) -> Tensor",
    _infer,
    _allocate,
)


def _route(
    keys: torch._C.DispatchKeySet,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Compilers trace through this, so it decides by nothing that can change between runs of one graph."""
    eager = keys.raw_repr() in registry.EAGER_KEYS
    if torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (attn_mask is not None and attn_mask.requires_grad)
    ):
        reason = "the call needs gradients"
    elif dropout_p != 0:
        reason = "the call has dropout"
    elif query.dtype not in _HALVES:
        reason = f"the kernels take float16 and bfloat16, not {query.dtype}"
    elif forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        reason = "the call is under forward-mode AD or a torch.func transform"
    else:
        return (_infer if eager else _opaque_infer)(query, key, value, attn_mask, is_causal, scale, enable_gqa)

    # PyTorch misses some bad shapes, and names no argument for others.
    shape = shapes.output_shape(query, key, value, attn_mask, enable_gqa)
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout_p must be between 0 and 1, but is {dropout_p}")
    if eager or torch._C._are_functorch_transforms_active():
        dispatcher.fallback(reason)
    else:
        registry.report_fallback(query, NAME, reason)
    if any(size == 0 for size in (*shape, key.shape[-2])):
        return native.zeros(shape, query, key, value, attn_mask)
    return native.attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


flash_attn = registry.define_public(
    f"{NAME}(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0,"
    " bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor",
    _route,
    dispatcher,
)
