"""`torch.ops.tuned.flash_attn`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad

from torch_tunedops import _autograd
from torch_tunedops._settings import current
from torch_tunedops._trace import record
from torch_tunedops.ops import registry, transforms
from torch_tunedops.ops.attention import native, shapes, task, training
from torch_tunedops.ops.attention.problem import DTYPES
from torch_tunedops.ops.attention.quantised import task as quantised_task
from torch_tunedops.ops.attention.variants import native as variant_native
from torch_tunedops.ops.attention.variants import task as variant_task
from torch_tunedops.ops.attention.variants.call import Call
from torch_tunedops.tuning.dispatch import Dispatcher

NAME = "flash_attn"


def _either(plain: Callable[..., Any], variant: Callable[..., Any]) -> Callable[..., Any]:
    """The variants' forward calls share this op's name, tables and cache. They have more arguments."""
    return lambda *args: variant(*args) if len(args) == len(Call._fields) else plain(*args)


def _describe(*args: Any) -> task.AttentionTask:
    if current().attention_precision != "exact" and _autograd.is_training():
        return replace(task.describe(*args), why_exact="the call is part of a pass with gradients, so it stays exact")
    return quantised_task.describe(*args)


dispatcher = Dispatcher(NAME, _either(_describe, variant_task.describe), _either(native.infer, variant_native.forward))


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


def _dispatch(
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
    # One flat tuple is the quickest to build, hash and compare.
    signature: tuple[Any, ...] = (
        query.shape, query.stride(), query.dtype, query.device,
        key.shape, key.stride(), key.dtype, key.device,
        value.shape, value.stride(), value.dtype, value.device,
        (query.data_ptr() | key.data_ptr() | value.data_ptr()) & 15, is_causal, scale, enable_gqa,
        _autograd.is_training(),
    )  # fmt: skip
    if attn_mask is not None:
        signature += (attn_mask.shape, attn_mask.stride(), attn_mask.dtype, attn_mask.device, attn_mask.data_ptr() & 15)
    return dispatcher(signature, query, key, value, attn_mask, is_causal, scale, enable_gqa)


def _infer(query: torch.Tensor, *others: Any) -> torch.Tensor:
    return shapes.in_output_layout(_dispatch(query, *others), query)


def _serves_per_sample_gradients() -> bool:
    """Their forward pass is a call without gradients, which might run in 8 bits."""
    return transforms.wants_per_sample_gradients() and current().attention_precision == "exact"


def _why_pytorch_differentiates() -> str:
    if current().attention_precision != "exact" and transforms.wants_per_sample_gradients():
        return "per-sample gradients stay exact under attention_precision only on PyTorch's kernels"
    return "the call needs gradients, and is small or of a kind that we leave to PyTorch's backward"


def _infer_with_gradients(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, *scalars: Any
) -> torch.Tensor:
    if _serves_per_sample_gradients():
        return _per_sample(query, key, value, mask, *scalars)
    transforms.keep_tangents_out_of_graphs()
    dispatcher.fallback(_why_pytorch_differentiates())
    return shapes.in_output_layout(native.attention(query, key, value, mask, 0.0, *scalars), query)


_opaque_infer = registry.define_opaque(
    "_flash_attn_infer(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale,"
    " bool enable_gqa) -> Tensor",
    _infer,
    _allocate,
    _infer_with_gradients,
)
_per_sample = transforms.recomputing(_opaque_infer)  # PyTorch's fused backward would loop over the samples.


@registry.hidden_from_dynamo
def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    infer: Callable[..., torch.Tensor] = _dispatch,
) -> torch.Tensor:
    """The op's body. As it stands it is for ordinary tensors, and leaves any result of PyTorch's in its own layout.

    Compilers trace through it, so its choice must hold for every run of one graph.
    """
    needs_gradients = torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (attn_mask is not None and attn_mask.requires_grad)
    )
    if needs_gradients or dropout_p != 0:
        if training.takes(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa):
            return training.attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        reason = _why_pytorch_differentiates() if needs_gradients else "the call has dropout"
    elif query.dtype not in DTYPES:
        reason = f"the kernels take float16, bfloat16 and float32, not {query.dtype}"
    elif forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        transforms.keep_tangents_out_of_graphs()
        reason = "the call is under forward-mode AD or a torch.func transform"
    else:
        return infer(query, key, value, attn_mask, is_causal, scale, enable_gqa)

    shapes.check_dropout(dropout_p)
    traced = infer is _opaque_infer and not torch._C._are_functorch_transforms_active()
    # PyTorch misses some bad shapes, and names no argument for others. Checking costs more than its whole call.
    if infer is _opaque_infer or attn_mask is not None or not shapes.is_commonplace(query, key, value):
        shape = shapes.output_shape(query, key, value, attn_mask, enable_gqa)
        empty = shapes.is_empty(shape, key)
    else:
        empty = False
    if not traced:
        dispatcher.fallback(reason)
    elif not torch.compiler.is_exporting():  # An exported graph of PyTorch's ops should not need this package.
        registry.report_fallback(query, NAME, reason)
    if empty:
        return native.zeros(shape, query, key, value, attn_mask)
    return native.attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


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
    if keys.raw_repr() in registry.EAGER_KEYS:
        return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, _infer)
    args = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if _serves_per_sample_gradients() and dropout_p == 0:
        return _per_sample(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    rule = registry.subclass_rule(args)
    return attend(*args, _opaque_infer) if rule is None else rule(flash_attn, *args)


flash_attn = registry.define_public(
    f"{NAME}(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0,"
    " bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor",
    _route,
    dispatcher,
    lambda dtype, *args, **kwargs: ([registry.autocast_to(dtype, x) for x in args], kwargs),
)
