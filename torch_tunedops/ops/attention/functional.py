"""`scaled_dot_product_attention`: the op, for ordinary and distributed tensors, and PyTorch's function for the rest."""

from __future__ import annotations

import sys
import threading
from typing import Any

import torch
import torch.nn.functional as F

from torch_tunedops._compat import pytorch
from torch_tunedops._compat.pytorch import FakeTensor, pytorch_sdpa
from torch_tunedops.ops.attention.familiar import attend_directly
from torch_tunedops.ops.attention.native import enabled_backends
from torch_tunedops.ops.attention.op import dispatcher, flash_attn

_ORDINARY = (torch.Tensor, torch.nn.Parameter, FakeTensor)
_DISTRIBUTED = ("DTensor", "AsyncCollectiveTensor")  # By name, since their modules are slow to import.
_NUMBERS = (float, int)

renaming = threading.RLock()
"""Held by whoever changes what `F.scaled_dot_product_attention` names."""


class _Function:
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments, on the tuned kernels."""

    # An object, because a class that stores a Python function would bind it as a method, unlike PyTorch's builtin.

    def __init__(self) -> None:
        self.__name__ = self.__qualname__ = "scaled_dot_product_attention"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(
        self,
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
        compiling = torch.compiler.is_dynamo_compiling()
        # Here the dispatcher would only hand the call back, and a trip through it costs as much as a launch.
        if (
            not compiling
            and type(is_causal) is type(enable_gqa) is bool
            and type(dropout_p) in _NUMBERS
            and (scale is None or type(scale) is float)
        ):
            out = attend_directly(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
            if out is not None:
                return out

        tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
        args: tuple[Any, ...] = (query, key, value, attn_mask, dropout_p, is_causal)
        kwargs: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        if not all(_suits_the_op(tensor) for tensor in tensors):
            if not is_causal and _is_plain_causal(attn_mask):
                return scaled_dot_product_attention(
                    query, key, value, None, dropout_p, True, scale=scale, enable_gqa=enable_gqa
                )
            return pytorch_sdpa(*args, **kwargs) if compiling else _for_subclasses(args, kwargs)
        if not compiling:
            if pytorch.in_function_mode():
                return torch.overrides.handle_torch_function(scaled_dot_product_attention, tensors, *args, **kwargs)
            # The runtimes of TorchScript and ONNX do not have our ops.
            if pytorch.is_jit_tracing() or (type(query) is FakeTensor and torch.onnx.is_in_onnx_export()):
                return pytorch_sdpa(*args, **kwargs)
            if enabled_backends() == ("math",):
                dispatcher.fallback("sdpa_kernel allows only the math backend")
                return pytorch_sdpa(*args, **kwargs)
            if not (isinstance(is_causal, bool) and isinstance(dropout_p, _NUMBERS) and not isinstance(scale, str)):
                return _for_odd_scalars(args, kwargs)
        return flash_attn(*args, **kwargs)


scaled_dot_product_attention = _Function()


def _suits_the_op(tensor: Any) -> bool:
    cls = type(tensor)
    if cls in _ORDINARY:
        return not tensor.is_nested
    return cls.__name__ in _DISTRIBUTED and cls.__module__.startswith("torch.distributed.")


def _for_subclasses(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """A subclass may know SDPA as the builtin, or as whatever `F` holds. For this call the two are the same."""
    if not isinstance(args[0], torch.fx.Proxy):
        dispatcher.fallback("an argument is a tensor subclass or a nested tensor")
    if not torch.overrides.has_torch_function(args[:4]):
        return pytorch_sdpa(*args, **kwargs)
    with renaming:
        current, F.scaled_dot_product_attention = F.scaled_dot_product_attention, pytorch_sdpa
        try:
            return pytorch_sdpa(*args, **kwargs)
        finally:
            F.scaled_dot_product_attention = current


def _for_odd_scalars(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Let PyTorch's parser judge them, since it is stricter than an op's and raises `TypeError`."""
    empty = torch.empty(1, 0, 1)
    pytorch_sdpa(empty, empty, empty, None, *args[4:], **kwargs)
    return flash_attn(*args[:4], float(args[4]), bool(args[5]), **kwargs)


def _is_plain_causal(mask: object) -> bool:
    """Whether `mask` is a `CausalBias` that means the same as `is_causal=True`."""
    bias = sys.modules.get("torch.nn.attention.bias")  # Importing it takes a second, and whoever has one did so.
    if bias is None or not isinstance(mask, bias.CausalBias):
        return False
    return bool(mask.variant == bias.CausalVariant.UPPER_LEFT or mask.seq_len_q == mask.seq_len_kv)
