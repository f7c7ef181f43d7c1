"""`scaled_dot_product_attention`: the op, for ordinary tensors, and PyTorch's function for the rest."""

from __future__ import annotations

import sys

import torch
from torch._subclasses.fake_tensor import FakeTensor

from torch_tunedops.ops.attention.native import pytorch_sdpa
from torch_tunedops.ops.attention.op import dispatcher, flash_attn

_ORDINARY = (torch.Tensor, torch.nn.Parameter, FakeTensor)


def scaled_dot_product_attention(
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
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments, on the tuned kernels."""
    if (
        type(query) in _ORDINARY
        and type(key) in _ORDINARY
        and type(value) in _ORDINARY
        and (attn_mask is None or type(attn_mask) in _ORDINARY)
        and not (query.is_nested or key.is_nested or value.is_nested)
    ):
        if torch.compiler.is_dynamo_compiling() or not _leaving_pytorch(query):
            return flash_attn(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    elif not is_causal and _is_plain_causal(attn_mask):
        return scaled_dot_product_attention(
            query, key, value, None, dropout_p, True, scale=scale, enable_gqa=enable_gqa
        )
    elif not torch.compiler.is_dynamo_compiling() and not isinstance(query, torch.fx.Proxy):
        dispatcher.fallback("an argument is a tensor subclass or a nested tensor")
    return pytorch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _leaving_pytorch(query: torch.Tensor) -> bool:
    """Whether the call is being recorded for TorchScript or ONNX, whose runtimes do not have our ops."""
    return torch._C._is_tracing() or (type(query) is FakeTensor and torch.onnx.is_in_onnx_export())


def _is_plain_causal(mask: object) -> bool:
    """Whether `mask` is a `CausalBias` that means the same as `is_causal=True`."""
    bias = sys.modules.get("torch.nn.attention.bias")  # Importing it takes a second, and whoever has one did so.
    if bias is None or not isinstance(mask, bias.CausalBias):
        return False
    return bool(mask.variant == bias.CausalVariant.UPPER_LEFT or mask.seq_len_q == mask.seq_len_kv)
