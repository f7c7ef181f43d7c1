"""Under autocast, an op returns the dtype that its expression in PyTorch's ops would."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_tunedops._compat import pytorch

_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU", "xpu": "AutocastXPU", "mps": "AutocastMPS"}


def autocast_to(dtype: torch.dtype, x: Any) -> Any:
    """Cast `x` if autocast would: if it is a floating-point tensor short of float64, on a device with autocast on."""
    eligible = isinstance(x, torch.Tensor) and x.dtype not in (dtype, torch.float64) and x.is_floating_point()
    if not eligible or x.device.type not in _KEYS or not torch.is_autocast_enabled(x.device.type):
        return x
    if x.requires_grad or 0 not in x.stride():
        return x.to(dtype)
    # A plain cast would write out every copy along a broadcast dim.
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.stride())].to(dtype).expand(x.shape)


def as_input_of(op: str, x: torch.Tensor) -> torch.Tensor:
    """Cast `x` as autocast does for one of PyTorch's norms, which it runs in float32 on some devices and releases."""
    return autocast_to(torch.float32, x) if _runs_in_float32(op, x.device.type) else x


def promoted(x: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
    """Cast `x` to the dtype of its sum with `others`. A scalar tensor does not widen one with dims."""
    present = [other for other in (x, *others) if other is not None and other.is_floating_point()]
    if not x.is_floating_point():
        return x
    dtypes = [other.dtype for other in present if other.dim()] or [other.dtype for other in present]
    dtype = functools.reduce(torch.promote_types, dtypes)
    return x if dtype == x.dtype else x.to(dtype)


def register(library: torch.library.Library, op: Any, cast: Callable[..., Any]) -> None:
    """`cast` takes the ambient dtype and a call's arguments. It returns them cast: by position, and by name."""
    for device_type, key in _KEYS.items():
        library.impl(op, _kernel(op, cast, device_type, key), key)


def _kernel(op: Any, cast: Callable[..., Any], device_type: str, key: str) -> Callable[..., Any]:
    keys = pytorch.DispatchKeySet(getattr(pytorch.DispatchKey, key))

    @pytorch.hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast(torch.get_autocast_dtype(device_type), *args, **kwargs)
        with pytorch.without_keys(keys):
            return op(*args, **kwargs)

    return kernel


@functools.cache
def _runs_in_float32(op: str, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    return hasattr(pytorch.DispatchKey, key) and pytorch.has_kernel(f"aten::{op}", key)
